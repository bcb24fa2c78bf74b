import math

import pytest
import torch

from mxfp4_moe_plugin.core.mxfp4 import dequantize
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.core.weights import MATRIX_ROLES
from mxfp4_moe_plugin.layouts import hopper
from mxfp4_moe_plugin.layouts.hopper import HopperLayout
from tests.samples import are_equal, random_weights

CPU = torch.device("cpu")
LAYOUT = HopperLayout()
SHAPES = [Shape(1, 32, 32), Shape(3, 96, 160), Shape(5, 256, 64), Shape(2, 2880, 96)]
SHAPES += [Shape(3, 96, 160, has_bias=True), Shape(5, 256, 64, has_bias=True)]


@pytest.mark.parametrize("layout", [LAYOUT, HopperLayout("fp8")], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_packing_in_place_loses_nothing(shape, layout, monkeypatch):
    monkeypatch.setattr(hopper, "_BYTES_AT_A_TIME", 1)  # so that experts overwrite each other
    original, packed = random_weights(shape, 0, (0, 256)), layout.allocate(shape, CPU)
    plain = layout.plain_view(packed, shape).copy_(original)
    assert (plain.w13.data_ptr(), plain.w2.data_ptr()) == (
        packed.w13.data_ptr(),
        packed.w2.data_ptr(),
    )

    assert layout.pack(plain, packed) is packed
    assert are_equal(layout.unpack(packed, shape), original)
    assert are_equal(layout.pack(original), packed)
    assert are_equal(original, random_weights(shape, 0, (0, 256)))


@pytest.mark.parametrize("word", range(4))
def test_a_word_decodes_to_the_fragment_that_the_tensor_cores_expect(word):
    weights = random_weights(Shape(1, 128, 128))
    weights.w13_scale.fill_(127)
    values = dequantize(weights.w13, weights.w13_scale)[0]
    band, chunk, tile, lane = 1, 1, 5, 22
    start = 4352 * (2 * band + chunk)
    codes = LAYOUT.pack(weights).w13[0, start : start + 4096].view(torch.uint32).view(8, 32, 4)
    words = codes[tile, lane].tolist()

    # `decode_in_steps` of csrc/decode_bf16.cuh.
    spare = words[word & 2] & 0x06030603 | (words[word | 1] & 0x06030603) << 2
    turns = [(words[word], 0), (words[word], 4), (words[word], 10), (spare, 12 if word % 2 else 6)]
    pairs = [(bits << left | bits >> 32 - left) & 0x81C081C0 for bits, left in turns]
    got = torch.tensor(pairs, dtype=torch.uint32).view(torch.bfloat16).double() * 2.0**126

    gate, k = 64 * band + 8 * tile + lane // 4, 64 * chunk + 16 * word + lane % 4 * 2
    expected = [values[row, k + skip :][:2] for skip in (0, 8) for row in (gate, 128 + gate)]
    assert got.tolist() == torch.cat(expected).tolist()


@pytest.mark.parametrize("chunks", [1, 2, 3, 4])
def test_in_fp8_each_weight_meets_its_column_and_its_scale(chunks):
    weights = random_weights(Shape(1, 128, 64 * chunks))
    tile, row = 5, 3
    expected = dequantize(weights.w2, weights.w2_scale)[0, 16 * tile + row].tolist()
    band = HopperLayout("fp8").pack(weights).w2[0]
    stored, tops = band[:-128].view(chunks, 4352), band[-128:].view(8, 8, 2)
    codes = stored[:, :4096].view(torch.uint32).view(chunks, 8, 8, 4, 2, 2)[:, tile, row, ..., 0]
    distances = stored[:, 4096:].view(chunks, 8, 8, 4)[:, tile, row]

    # `store_piece` and `decode` of csrc/decode_fp8.cuh, with `chunk_with_scales`.
    got = []
    for column in range(64 * chunks):
        run = column // 16
        if run < chunks // 2 * 8 and (run ^ run >> 2) % 2:
            run ^= 5
        (chunk, lane), half, byte = divmod(run, 4), column // 8 % 2, column % 4
        word = codes[chunk, lane, column // 4 % 2].item()
        size = (0, 0.5, 1, 1.5, 2, 3, 4, 6)[word >> 16 * half + 4 * byte & 7]
        is_negative = word << 4 * half >> 8 * byte + 7 & 1
        distance = distances[min(chunk & ~1 | lane % 2, chunks - 1), lane // 2]
        got.append(
            (-size if is_negative else size) * 2.0 ** (int(tops[tile, row, 0] - distance) - 127)
        )
    assert got == expected


@pytest.mark.parametrize(
    ("hidden", "intermediate", "overhead"),
    [(7168, 256, 0), (7168, 384, 0), (3584, 192, 0), (2880, 2880, 0), (2048, 352, 0.1)],
)
def test_padding_is_small(hidden, intermediate, overhead):
    shape = Shape(8, hidden, intermediate)
    plain = sum(math.prod(role.size(shape)) for role in MATRIX_ROLES)
    assert sum(map(math.prod, LAYOUT.packed_sizes(shape).values())) <= plain * (1 + overhead)
