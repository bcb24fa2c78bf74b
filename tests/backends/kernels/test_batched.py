"""Batched calls, with NaN in every row that is not in use."""

import pytest
import torch

from mxfp4_moe_plugin import Experts
from mxfp4_moe_plugin.core.activation import Activation
from mxfp4_moe_plugin.core.masked import MaskedBatch, one_expert_each, quantize_groups
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.tools.tuner.poison import Poisoned
from tests.backends.kernels.harness import (
    DEVICE,
    ON_GPU,
    Bench,
    Kernels,
    assert_rows_match,
    exact,
    random_weights,
)

SHAPE = Shape(4, 384, 160)
CAPACITY = 333 if ON_GPU else 21


class BatchedBench(Bench):
    def __init__(self, shape, kernels, **options):
        super().__init__(shape, kernels, batched=True, **options)

    def run(self, plan, batch):
        """The rows in use."""
        with Poisoned():
            out = torch.empty_like(batch.x, dtype=batch.out_dtype)
            launch = self.backend.bind_batched(plan, batch.x.shape[1], batch.likely_rows)
            launch(self.packed, batch, out)
        return out[batch.is_used()]

    def check(self, batch):
        precision = self.layer.precision
        expected = exact_rows(self.weights, batch, precision, self.layer.activation)
        for plan in self.plans:
            assert_rows_match(self.run(plan, batch), expected, f"{plan}, {batch.counts}", precision)


def exact_rows(weights, batch, precision, activation=None):
    counts = batch.counts.clamp(0, batch.x.shape[1]).tolist()
    x = batch.x.double()
    if batch.scales is not None:
        x *= batch.scales.repeat_interleave(128, -1)
    rows = torch.cat([own[:count] for own, count in zip(x, counts, strict=True)])
    ids = torch.repeat_interleave(torch.tensor(counts, device=DEVICE))
    is_rounded = batch.scales is not None
    return exact(weights, one_expert_each(rows, ids), activation, precision, is_rounded)


def received(shape, counts, capacity=CAPACITY, seed=0, **hints):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    x = torch.randn(shape.experts, capacity, shape.hidden, generator=generator, device=DEVICE)
    counts = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    batch = MaskedBatch(x.bfloat16(), counts, **hints)
    batch.x[~batch.is_used()] = torch.nan
    return batch


def in_fp8(batch):
    """As DeepEP sends it: the scales of one line lie together."""
    values, scales = quantize_groups(batch.x)
    return batch._replace(x=values, scales=scales.mT.contiguous().mT)


@pytest.fixture(scope="module")
def bench(kernels):
    return BatchedBench(SHAPE, kernels)


@pytest.fixture(scope="module")
def fp8_bench():
    return BatchedBench(SHAPE, Kernels("hopper", "fp8"))


@pytest.mark.parametrize(
    "counts",
    [(0, 0, 0, 0), (0, 0, CAPACITY, 0), (1, 0, 17, 8), (CAPACITY + 1, -3, 2**31 - 1, 0)],
    ids=["idle", "one-full", "uneven", "clamped"],
)
def test_counts(bench, counts):
    bench.check(received(SHAPE, counts))


def test_x_is_left_as_it_was(bench):
    batch = received(SHAPE, (3, 0, 9, 1))
    before = batch.x.clone()
    bench.run(bench.plans[0], batch)
    assert torch.equal(batch.x.view(torch.int16), before.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(bench, dtype):
    batch = received(SHAPE, (3, 0, 9, 1))
    batch = batch._replace(x=(batch.x / 4).to(dtype))
    bench.check(batch)


@pytest.mark.on_gpu
def test_far_more_rows_than_expected_give_the_same_bits(bench):
    """Hopper's scratch then serves several rounds."""
    batch = received(SHAPE, (4096, 3, 4000, 2777), capacity=4096, expected_rows=1)
    bench.check(batch)
    for plan in bench.plans:
        expected = bench.run(plan, batch._replace(expected_rows=4 * 4096))
        assert all(torch.equal(bench.run(plan, batch), expected) for _ in range(5))


@pytest.mark.parametrize(
    "shape",
    [
        Shape(3, 416, 96, has_bias=True),
        pytest.param(Shape(3, 224, 64, has_bias=True), marks=pytest.mark.on_gpu),
        pytest.param(Shape(200, 2880, 32), marks=pytest.mark.on_gpu),
    ],
    ids=str,
)
def test_ragged_sizes_and_biases(kernels, shape):
    """With 200 experts, each count of rows occurs."""
    bench = BatchedBench(shape, kernels, activation=Activation("swiglu_oai"))
    bench.check(received(shape, [(9 + 7 * i) % 200 for i in range(shape.experts)]))


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [(0, 0, 0, 0), (1, 0, CAPACITY, 70)], ids=str)
def test_an_fp8_dispatch(fp8_bench, counts):
    fp8_bench.check(in_fp8(received(SHAPE, counts)))


@pytest.mark.gpu
def test_each_line_keeps_its_own_scale(fp8_bench):
    batch = in_fp8(received(SHAPE, (4096, 3, 0, 900), capacity=4096, expected_rows=1))
    generator = torch.Generator(DEVICE).manual_seed(0)
    binades = torch.randint(-12, 3, batch.scales.shape, generator=generator, device=DEVICE)
    batch.scales.mul_(2.0**binades)
    batch.scales[0, :3, :3].fill_diagonal_(0)
    fp8_bench.check(batch)


@pytest.mark.on_gpu
def test_a_graph_follows_new_counts(kernels):
    weights = random_weights(SHAPE)
    experts, batch = Experts(*weights.tensors(), **kernels.options), received(SHAPE, (1, 2, 3, 4))
    experts.batched(batch.x, batch.counts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts.batched(batch.x, batch.counts)

    for seed, counts in enumerate([(CAPACITY,) * 4, (0, 0, 0, 0), (0, 77, 0, 1)]):
        new = received(SHAPE, counts, seed=seed)
        batch.x.copy_(new.x), batch.counts.copy_(new.counts), out.fill_(torch.nan)
        graph.replay()
        expected = exact_rows(weights, new, kernels.precision)
        assert_rows_match(out[new.is_used()], expected, precision=kernels.precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_hoppers_scratch_does_not_follow_the_capacity(precision):
    bench = BatchedBench(SHAPE, Kernels("hopper", precision))

    def scratch_bytes(capacity):
        batch = received(SHAPE, (8, 8, 8, 8), capacity)
        out = torch.empty_like(batch.x)
        torch.cuda.reset_peak_memory_stats()
        bench.backend.bind_batched(bench.plans[0], capacity, 32)(bench.packed, batch, out)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    # Only the list of blocks grows, by 20 bytes a block.
    assert scratch_bytes(8192) < 1.1 * scratch_bytes(1024)
