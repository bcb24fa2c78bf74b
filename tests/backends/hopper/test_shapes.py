"""Sizes and address arithmetic."""

import pytest
import torch

from mxfp4_moe_plugin.backends.hopper.sorted import MAX_SCRATCH_BYTES
from mxfp4_moe_plugin.layer import Shape, Weights
from tests.backends.hopper.harness import (
    GPU,
    Bench,
    assert_rows_match,
    exact,
    random_batch,
    random_weights,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 32, 32),
        Shape(48, 2912, 160),
        Shape(7, 416, 640),
    ],
    ids=str,
)
def test_ragged_sizes(precision, shape):
    bench = Bench(shape, precision)
    for tokens in (300, 1, 9, 33):
        bench.check(random_batch(shape, tokens, 3))


def test_every_count_of_rows(precision):
    """Expert e gets e + 1 rows, which reaches each N and each way to cut an expert in two."""
    shape = Shape(1024, 128, 384)
    ids = torch.arange(200, device=GPU).repeat_interleave(torch.arange(1, 201, device=GPU))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 4)
    Bench(shape, precision).check(random_batch(shape, *ids.shape)._replace(topk_ids=ids))


def test_most_experts_and_slots(precision):
    shape = Shape(1024, 128, 384)
    bench = Bench(shape, precision)
    for tokens in (1, 8, 200):
        bench.check(random_batch(shape, tokens, 32))


@pytest.mark.large
def test_deepseek_v3_across_batch_sizes(precision):
    shape = Shape(33, 7168, 512)
    bench = Bench(shape, precision)
    for tokens in (1, 2, 16, 128, 512):  # with stage-1 items whole, halved and quartered
        bench.check(random_batch(shape, tokens, 9))


@pytest.mark.large
def test_weights_past_4_gib(precision):
    shape = Shape(600, 7168, 2048)  # w2 alone has 4.4 GiB
    last = random_weights(Shape(1, 7168, 2048))
    # Only the last expert is real, and the plain tensors take no memory.
    bench = Bench(shape, precision, Weights(*(tensor.expand(600, -1, -1) for tensor in last)))
    for tensor in bench.packed:
        tensor[:-1] = 0
    batch = random_batch(shape, 5, 2)
    bench.check(batch._replace(topk_ids=torch.full_like(batch.topk_ids, 599)))


@pytest.mark.large
def test_activations_past_4_gib_in_bounded_scratch(precision):
    shape, tokens = Shape(4, 7168, 32), 310_000
    bench, batch = Bench(shape, precision), random_batch(shape, tokens, 2)
    sample = slice(tokens - 1, None, 1), slice(0, tokens, 997)
    for plan in bench.plans:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = bench.run(plan, batch)
        scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
        assert scratch < MAX_SCRATCH_BYTES * 1.01
        assert out.isfinite().all()
        for rows in sample:
            expected = exact(bench.weights, batch.rows(rows), precision=precision)
            assert_rows_match(out[rows], expected, plan, precision)
        del out
