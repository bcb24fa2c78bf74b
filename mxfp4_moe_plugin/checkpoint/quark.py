"""The `quantization_config` of AMD Quark's MXFP4 exports."""

from collections.abc import Mapping, Sequence
from typing import Any

from mxfp4_moe_plugin.mxfp4 import BLOCK

_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": BLOCK, "scale_format": "e8m0"}


def declares_mxfp4(config: Mapping[str, Any]) -> bool:
    """Whether any of the config's rules gives a layer MXFP4 weights."""
    rules = [
        config.get("global_quant_config") or {},
        *(config.get("layer_quant_config") or {}).values(),
        *(config.get("layer_type_quant_config") or {}).values(),
    ]
    return any(_is_mxfp4(rule.get("weight")) for rule in rules)


def mxfp4_config(exclude: Sequence[str]) -> dict[str, Any]:
    """A W4A4 config like that of AMD's DeepSeek checkpoints, for all but the excluded layers."""
    spec = _MXFP4 | {"ch_axis": -1, "scale_calculation_mode": "even"}
    return {
        "quant_method": "quark",
        "global_quant_config": {
            "weight": spec | {"is_dynamic": False},
            "input_tensors": spec | {"is_dynamic": True},
        },
        "exclude": list(exclude),
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "export": {
            "kv_cache_group": [],
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
    }


def _is_mxfp4(spec: Any) -> bool:
    if isinstance(spec, list) and len(spec) == 1:  # Quark lists the stages of a quantisation
        spec = spec[0]
    return isinstance(spec, dict) and all(spec.get(key) == _MXFP4[key] for key in _MXFP4)
