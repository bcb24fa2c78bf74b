"""What the backends share."""

from dataclasses import replace

import pytest
import torch

from mxfp4_moe_plugin.backends.base import check_packed, pieces
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.layouts.hopper import HopperLayout
from mxfp4_moe_plugin.layouts.shuffled import ShuffledLayout
from tests.samples import LAYER, SHAPE


@pytest.mark.parametrize("tokens", [0, 1, 7, 8, 15, 100])
def test_pieces_are_few_even_and_cover_the_batch(tokens):
    runs = [range(tokens)[rows] for rows in pieces(tokens, 7)]
    assert [token for run in runs for token in run] == list(range(tokens))
    assert len(runs) == (tokens + 6) // 7
    assert all(len(run) <= min(7, len(other) + 1) for run in runs for other in runs)


@pytest.mark.parametrize("layout", [HopperLayout(), ShuffledLayout()], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: {"w13": packed.w13[1:]},
        lambda packed: {"w2": packed.w2.mT.contiguous().mT},
        lambda packed: {"w2": packed.w2.to("meta")},
        lambda packed: {"w2_scale": packed.w2 if packed.w2_scale is None else None},
    ],
    ids=["size", "strides", "device", "roles"],
)
def test_weights_that_the_kernels_would_misread_are_refused(layout, damage):
    packed, sizes = layout.allocate(SHAPE, torch.device("cpu")), layout.packed_sizes(SHAPE)
    check_packed(LAYER, packed, sizes)
    with pytest.raises(UsageError, match="not packed for 4 experts"):
        check_packed(LAYER, replace(packed, **damage(packed)), sizes)
