"""Sizes and address arithmetic."""

import itertools

import pytest
import torch

from mxfp4_moe_plugin import Experts
from mxfp4_moe_plugin.backends.base import MAX_WORKSPACE_BYTES
from mxfp4_moe_plugin.backends.hopper.gemv import GemvPlan
from mxfp4_moe_plugin.backends.hopper.sorted import SortedPlan
from mxfp4_moe_plugin.core.spec import Shape
from tests.backends.kernels.harness import (
    DEVICE,
    ON_GPU,
    Bench,
    Kernels,
    assert_rows_match,
    exact,
    random_batch,
    random_weights,
)
from tests.samples import in_aiters_layout, relative_error


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 32, 32),
        Shape(2, 416, 288),
        pytest.param(Shape(48, 2912, 160), marks=pytest.mark.on_gpu),
        pytest.param(Shape(7, 416, 640), marks=pytest.mark.on_gpu),
    ],
    ids=str,
)
def test_ragged_sizes(kernels, shape):
    bench = Bench(shape, kernels)
    for tokens in (300, 1, 9, 33) if ON_GPU else (5,):
        bench.check(random_batch(shape, tokens, 3))


def test_more_pairs_than_the_sort_reads_at_once(kernels):
    shape = Shape(2, 32, 32)
    batch = random_batch(Shape(40, 32, 32), 300, 8)  # few are local, so few blocks need running
    Bench(shape, kernels).check(batch)


@pytest.mark.on_gpu
def test_every_count_of_rows(kernels):
    """Expert e gets e + 1 rows, which reaches each N and each way to cut an expert in two."""
    shape = Shape(1024, 128, 384)
    ids = torch.arange(200, device=DEVICE).repeat_interleave(torch.arange(1, 201, device=DEVICE))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 4)
    Bench(shape, kernels).check(random_batch(shape, *ids.shape)._replace(topk_ids=ids))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_hopper_blocks_of_other_sizes(precision):
    shape = Shape(7, 416, 640, has_bias=True)
    plans = [
        SortedPlan(
            precision=precision, block_rows=rows, warp_tiles=tiles, step_lines=lines, down_bands=2
        )
        for rows, tiles, lines in ((80, 1, 1), (96, 2, 2), (104, 2, 2), (16, 1, 3), (48, 1, 4))
        if precision == "bf16" or lines <= 2
    ]
    bench = Bench(shape, Kernels("hopper", precision), plans=plans)
    for tokens in (9, 230, 600):
        bench.check(random_batch(shape, tokens, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        Shape(12, 2880, 2880, has_bias=True),
        Shape(40, 8192, 1408),
        Shape(3, 96, 8192),
        Shape(3, 896, 832),  # FP8 pairs chunks, and these are padded to an odd number
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_gemv_with_pairs_in_one_window_and_in_several(shape, precision):
    bench = Bench(shape, Kernels("hopper", precision), plans=[GemvPlan(precision=precision)])
    for tokens, top_k in itertools.product((1, 2, 3), (1, 4, 7, 13, 32)):
        batch = random_batch(shape, tokens, top_k)
        batch.topk_ids[0, 1::5] = -1
        bench.check(batch)


@pytest.mark.on_gpu
def test_most_experts_and_slots(kernels):
    shape = Shape(1024, 128, 384)
    bench = Bench(shape, kernels)
    for tokens in (1, 8, 520):
        bench.check(random_batch(shape, tokens, 32))


@pytest.mark.on_gpu
@pytest.mark.large
def test_deepseek_v3_across_batch_sizes(kernels):
    shape = Shape(33, 7168, 512)
    bench = Bench(shape, kernels)
    for tokens in (1, 2, 16, 128, 512):  # with stage-1 items whole, halved and quartered
        bench.check(random_batch(shape, tokens, 9))


@pytest.mark.on_gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "top_k", "counts"),
    [
        # The contest's seven timed calls, then its three checked ones.
        (Shape(257, 7168, 256), 9, (16, 128, 512)),
        (Shape(33, 7168, 512), 9, (16, 128, 512)),
        (Shape(33, 7168, 2048), 9, (512, 32)),
        (Shape(257, 4096, 1024), 9, (8,)),
        (Shape(65, 4096, 1536), 7, (128,)),
    ],
    ids=str,
)
def test_full_size_layers_from_shuffled_weights(kernels, shape, top_k, counts):
    weights = random_weights(shape)
    experts = Experts(*in_aiters_layout(weights).tensors(), layout="aiter", **kernels.options)
    for tokens in counts:
        batch = random_batch(shape, tokens, top_k)
        got, expected = experts(*batch[:3]), exact(weights, batch, precision=kernels.precision)
        assert_rows_match(got, expected, f"{tokens} tokens", kernels.precision)
        assert kernels.precision == "fp8" or relative_error(got, expected) < 0.01


@pytest.mark.on_gpu
@pytest.mark.large
def test_weights_past_4_gib(kernels):
    shape = Shape(600, 7168, 2048)  # w2 alone has 4.4 GiB
    last = random_weights(Shape(1, 7168, 2048))
    # Only the last expert is real, and the plain tensors take no memory.
    bench = Bench(shape, kernels, last.map(lambda tensor: tensor.expand(600, -1, -1)))
    for tensor in bench.packed.tensors():
        tensor[:-1] = 0
    batch = random_batch(shape, 5, 2)
    bench.check(batch._replace(topk_ids=torch.full_like(batch.topk_ids, 599)))


@pytest.mark.on_gpu
@pytest.mark.large
def test_activations_past_4_gib_in_bounded_workspace(kernels):
    shape, tokens = Shape(4, 7168, 32), 310_000
    bench, batch = Bench(shape, kernels), random_batch(shape, tokens, 2)
    sample = slice(tokens - 1, None, 1), slice(0, tokens, 997)
    for plan in bench.plans:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = bench.run(plan, batch)
        workspace = torch.cuda.max_memory_allocated() - before - out.nbytes
        assert workspace < MAX_WORKSPACE_BYTES * 1.01
        assert out.isfinite().all()
        for rows in sample:
            expected = exact(bench.weights, batch.rows(rows), precision=kernels.precision)
            assert_rows_match(out[rows], expected, plan, kernels.precision)
        del out
