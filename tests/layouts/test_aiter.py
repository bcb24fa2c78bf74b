import hashlib
from itertools import product

import pytest
import torch

from mxfp4_moe_plugin.layouts import aiter
from tests import golden


def random_bytes(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def test_weights_shuffle_as_in_aiter():
    vectors = golden.load("shuffle_weight")
    assert torch.equal(aiter.shuffle_weight(vectors["raw"]), vectors["standard"])
    assert torch.equal(aiter.unshuffle_weight(vectors["standard"]), vectors["raw"])
    assert torch.equal(aiter.shuffle_weight(vectors["raw"][1]), vectors["standard"][1])


@pytest.mark.parametrize("case", ["aligned", "ragged_k", "ragged_rows"])
def test_scales_shuffle_as_in_aiter(case):
    vectors = golden.load("shuffle_scale")
    raw, standard, defined = (vectors[f"{case}.{part}"] for part in ("raw", "standard", "defined"))
    raw = raw.flatten(0, 1)
    assert torch.equal(aiter.shuffle_scale(raw), standard.where(defined, 0x7F))
    # AITER leaves padding uninitialised, so it may hold NaN scales.
    assert torch.equal(aiter.unshuffle_scale(standard.where(defined, 0xFF), *raw.shape), raw)


@pytest.mark.parametrize("name", ["w1", "w2", "w1_scale", "w2_scale"])
def test_a_whole_layer_has_aiters_checksums(name):
    tensor = golden.load("layer")[name]
    is_scale = name.endswith("_scale")
    got = aiter.shuffle_scale(tensor.flatten(0, 1)) if is_scale else aiter.shuffle_weight(tensor)
    expected = golden.metadata("layer")[f"{name}_shuffled_sha256"]
    assert hashlib.sha256(got.numpy().tobytes()).hexdigest() == expected


@pytest.mark.parametrize("shape", [(16, 32), (48, 96), (3, 16, 160), (2, 2, 32, 32)])
def test_each_code_lands_at_its_documented_offset(shape):
    codes = random_bytes(*shape)
    rows, width = shape[-2:]
    row, byte = torch.arange(rows).unsqueeze(1), torch.arange(width)
    offset = row // 16 * 16 * width + byte // 16 * 256 + row % 16 * 16 + byte % 16
    shuffled = aiter.shuffle_weight(codes)
    assert torch.equal(shuffled.flatten(-2)[..., offset], codes)
    assert torch.equal(aiter.unshuffle_weight(shuffled), codes)


@pytest.mark.parametrize(("rows", "columns"), list(product([1, 48, 256, 257], [1, 8, 12])))
def test_ragged_scales_survive_a_round_trip(rows, columns):
    scales = random_bytes(columns, rows).T
    shuffled = aiter.shuffle_scale(scales)
    assert shuffled.shape[0] % 256 == shuffled.shape[1] % 8 == 0
    assert torch.equal(aiter.unshuffle_scale(shuffled, rows, columns), scales)


@pytest.mark.parametrize("function", [aiter.shuffle_weight, aiter.unshuffle_weight])
@pytest.mark.parametrize("shape", [(24, 32), (16, 48)])
def test_sizes_that_aiter_refuses_are_refused(function, shape):
    with pytest.raises(ValueError, match="use the plain layout"):
        function(random_bytes(*shape))


def test_scales_without_their_padding_are_refused():
    with pytest.raises(ValueError, match=r"\[256, 16\] once shuffled, not \[64, 12\]"):
        aiter.unshuffle_scale(random_bytes(64, 12), 64, 12)
