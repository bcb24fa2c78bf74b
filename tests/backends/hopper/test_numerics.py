"""Scales, activations, dtypes and repeatability."""

import pytest
import torch

from mxfp4_moe_plugin import Activation
from mxfp4_moe_plugin.layer import Batch, Shape
from mxfp4_moe_plugin.mxfp4 import MAX_SCALE
from tests.backends.hopper.harness import GPU, Bench, decode, random_batch, random_weights

pytestmark = pytest.mark.gpu

SHAPE = Shape(32, 256, 128)
EIGHT, ONE_128TH = 130, 120  # as scale bytes
CODE_OF_FOUR = 6


def test_every_code_and_scale_decodes_exactly(precision):
    """Stage 1 is set up to pass on a one-hot row, so the output is a column of w2."""
    weights = random_weights(SHAPE)
    # Gate and up are 32 and 1/32 on the diagonal; silu(32) rounds to 32.
    column = torch.arange(128, device=GPU)
    weights.w13.zero_()
    for first_row in (0, 128):
        weights.w13[:, first_row + column, column // 2] = (CODE_OF_FOUR << column % 2 * 4).byte()
    weights.w13_scale[:, :128], weights.w13_scale[:, 128:] = EIGHT, ONE_128TH
    weights.w2[:] = (column[:64] * 2 % 16 + (column[:64] * 2 + 1) % 16 * 16).byte()
    # Expert 0 has one scale in a row, so some tiles have only small ones. Expert 1 mixes
    # them, and each tile of expert 2 spans one more binade than the last.
    # FP8 keeps products 448 times larger, and a row's sums in one float32's range.
    top, spread = (MAX_SCALE, MAX_SCALE) if precision == "bf16" else (243, 120)
    weights.w2_scale[0] = torch.arange(256).clamp(max=top)[:, None]
    weights.w2_scale[1] = top - (torch.arange(1024) * 101 % (spread + 1)).view(256, 4)
    weights.w2_scale[2] = 127 - torch.arange(256)[:, None] // 16 * (torch.arange(4) % 2)

    bench = Bench(SHAPE, precision, weights)
    x = torch.eye(128, 256, dtype=torch.bfloat16, device=GPU)
    for expert in (0, 1, 2):
        ids = torch.full((128, 1), expert, device=GPU)
        expected = decode(weights.w2[expert], weights.w2_scale[expert]).T
        for out in bench.outputs(Batch(x, torch.ones(128, 1, device=GPU), ids)):
            assert torch.equal(out.double(), expected)


def test_rows_whose_scales_are_far_apart(precision):
    """Each row has one giant block, which meets zeros, so the result is in the small ones."""
    weights, batch = random_weights(SHAPE), random_batch(SHAPE, 100, 2)
    weights.w13_scale[:, :, 0] += torch.arange(32, dtype=torch.uint8, device=GPU)[:, None]
    batch.x[:, :32] = 0
    Bench(SHAPE, precision, weights).check(batch)


@pytest.mark.parametrize("shift", [-90, 12, 90])
def test_gate_and_up_far_from_the_usual_scale(precision, shift):
    weights = random_weights(SHAPE)
    weights.w13_scale.copy_(weights.w13_scale.int() + shift)
    batch = random_batch(SHAPE, 40, 2)
    Bench(SHAPE, precision, weights).check(batch._replace(x=batch.x * 2.0**-shift))


@pytest.mark.parametrize(
    "activation",
    [
        Activation("silu", limit=10),
        Activation("swiglu_oai"),
        Activation("situ", beta=4, linear_beta=25),
    ],
    ids=lambda activation: activation.kind,
)
def test_activations(precision, activation):
    shape = Shape(4, 256, 96)  # padded columns must stay zero under each activation
    bench, batch = (
        Bench(shape, precision, few_plans=True, activation=activation),
        random_batch(shape, 50, 2),
    )
    bench.check(batch)
    bench.check(batch._replace(x=batch.x * 32))  # pre-activations near 50


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_has_the_dtype_of_x(precision, dtype):
    batch = random_batch(SHAPE, 40, 4)
    Bench(SHAPE, precision).check(batch._replace(x=batch.x.to(dtype) * 1.01))


def test_the_same_input_gives_the_same_bits(precision):
    bench, batch = Bench(SHAPE, precision), random_batch(SHAPE, 400, 8)
    for plan, first in zip(bench.plans, bench.outputs(batch), strict=True):
        assert all(torch.equal(bench.run(plan, batch), first) for _ in range(100))


def test_under_one_plan_a_row_does_not_depend_on_its_batch(precision):
    bench, batch = Bench(SHAPE, precision), random_batch(SHAPE, 400, 8)
    for rows in (slice(7, 8), slice(100, 140)):
        for alone, whole in zip(bench.outputs(batch.rows(rows)), bench.outputs(batch), strict=True):
            assert torch.equal(alone, whole[rows])


def test_batch_invariant_plans_all_give_the_same_bits(precision):
    weights, batch = random_weights(SHAPE), random_batch(SHAPE, 900, 8)
    weights.w13_scale[::2, ::50, 3] = 140
    bench = Bench(SHAPE, precision, weights, batch_invariant=True)
    whole = bench.run(bench.plans[0], batch)
    for rows in (slice(7, 8), slice(100, 140), slice(None)):
        assert all(torch.equal(out, whole[rows]) for out in bench.outputs(batch.rows(rows)))
