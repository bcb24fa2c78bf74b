"""What the real exporters wrote, on a CPU, for the random weights of the demo's tiny model.

`quark.json` is the `quantization_config` from amd-quark 0.13's `direct_quantize_checkpoint` with
its `MXFP4Scheme`. `compressed-tensors.json` is from compressed-tensors 0.20.1's `ModelCompressor`
with its MXFP4 preset, for one linear layer. `matrix.safetensors` holds eight rows of one expert:
as `source`, and as each exporter stored them.
"""

import json
from pathlib import Path

from safetensors.torch import load_file

_FOLDER = Path(__file__).parent


def config(exporter):
    return json.loads((_FOLDER / f"{exporter}.json").read_text())


def tensors():
    return load_file(_FOLDER / "matrix.safetensors")
