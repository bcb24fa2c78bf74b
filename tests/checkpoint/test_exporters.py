"""Bytes that our own quantiser did not make."""

import pytest
import torch

from mxfp4_moe_plugin import dequantize
from mxfp4_moe_plugin.checkpoint.formats import Format
from mxfp4_moe_plugin.checkpoint.requantize import requantize
from mxfp4_moe_plugin.checkpoint.tensors import plain_codes, plain_scales
from tests.checkpoint import exporters
from tests.samples import relative_error


@pytest.mark.parametrize("exporter", ["quark", "compressed-tensors"])
def test_an_export_decodes_to_what_quantising_at_load_gives(exporter):
    found = Format.of({"quantization_config": exporters.config(exporter)})
    assert (found.name, found.is_lossy, found.experts.activations) == (exporter, False, "mxfp4")
    assert found.serves("model.layers.1.mlp.experts")

    tensors = exporters.tensors()
    source = tensors["source"]
    codes, scales = (
        read(suffix, tensors[f"{exporter}.{suffix}"], *source.shape, found.layout)
        for read, suffix in (
            (plain_codes, found.experts.weight_suffix),
            (plain_scales, found.experts.scale_suffix),
        )
    )
    decoded = dequantize(codes, scales)
    assert relative_error(decoded, source) < 0.12
    assert torch.equal(decoded, dequantize(*requantize("source", source)))
