"""`Experts.batched` on the CPU. tests/backends/kernels has the kernels behind it."""

from dataclasses import replace

import pytest
import torch

from mxfp4_moe_plugin import Experts
from mxfp4_moe_plugin.backends.reference import ReferenceBackend
from mxfp4_moe_plugin.core.masked import quantize_groups
from mxfp4_moe_plugin.dispatch import op, selection
from mxfp4_moe_plugin.dispatch.verify import VerificationError, row_errors
from tests.samples import SHAPE, TiledBackend, by_name, random_weights

WEIGHTS = by_name(random_weights(replace(SHAPE, has_bias=True)))
CAPACITY = 6


class BatchedBackend(TiledBackend):
    has_batched_kernels = True
    factor = 1

    def bind_batched(self, plan, capacity, likely_rows):
        def launch(packed, batch, out):
            ReferenceBackend(self.layer, None).bind_batched(plan, 0, 0)(packed, batch, out)
            out *= self.factor if plan.tile == 64 else 1

        return launch


def use(monkeypatch, backend):
    monkeypatch.setattr(selection, "BACKENDS", {backend.name: backend})


def received(counts=(2, 0, 6, 1), capacity=CAPACITY, dtype=torch.bfloat16):
    """The buffers with NaN in all other rows, their counts, and which rows are in use."""
    size, counts = (SHAPE.experts, capacity, SHAPE.hidden), torch.tensor(counts, dtype=torch.int32)
    x = torch.randn(size, generator=torch.Generator().manual_seed(capacity)).to(dtype)
    is_used = torch.arange(capacity) < counts[:, None]
    return x.where(is_used[..., None], torch.nan), counts, is_used


def as_tokens(layer, x, is_used):
    ids = is_used.nonzero()[:, :1]
    return layer(x[is_used], torch.ones(ids.shape), ids)


@pytest.mark.parametrize("backend", [ReferenceBackend, TiledBackend], ids=["own", "gathered"])
@pytest.mark.parametrize(
    "counts",
    [(2, 0, 6, 1), (0, 0, 0, 0), (0, 0, 0, 6), (7, -1, 2**31 - 1, -(2**31))],
    ids=["uneven", "idle", "one-expert", "clamped"],
)
def test_each_row_gets_its_experts_unweighted_result(monkeypatch, backend, counts):
    use(monkeypatch, backend)
    layer, (x, counts, is_used) = Experts(**WEIGHTS), received(counts)
    before = x.clone()
    out = layer.batched(x, counts)
    assert out.shape == x.shape and torch.equal(out[is_used], as_tokens(layer, x, is_used))
    assert torch.equal(x.view(torch.int16), before.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_strided_views(dtype):
    layer, (x, counts, is_used) = Experts(**WEIGHTS), received(dtype=dtype)
    out = layer.batched(x.transpose(0, 1).contiguous().transpose(0, 1), counts.repeat(2, 1).T[:, 0])
    assert out.dtype == dtype and out.is_contiguous()
    assert torch.equal(out[is_used], as_tokens(layer, x, is_used))


def test_the_map_and_the_expected_rows_change_no_result():
    x, counts, is_used = received()
    expected = Experts(**WEIGHTS).batched(x, counts)[is_used]
    layer = Experts(**WEIGHTS, expert_map=[-1, 3, 2, -1, 1, 0])
    for rows in (0, 1, 10**12):
        assert torch.equal(layer.batched(x, counts, expected_rows=rows)[is_used], expected)


def test_buffers_without_rows():
    x, counts, _ = received(capacity=0)
    assert Experts(**WEIGHTS).batched(x, counts).shape == x.shape


def test_an_fp8_dispatch_is_not_rounded_again():
    weights = by_name(random_weights(replace(SHAPE, hidden=256)))
    x, counts, is_used = received()
    values, scales = quantize_groups(torch.cat([x, x.flip(2) / 50], 2))
    layer = Experts(**weights, precision="fp8")
    out = layer.batched(values, counts, scales.mT.contiguous().mT)
    rows = values.float() * scales.repeat_interleave(128, 2)
    assert out.dtype == torch.bfloat16
    assert row_errors(out[is_used], as_tokens(Experts(**weights), rows, is_used)).max() < 0.06
    assert not torch.equal(out[is_used], layer.batched(rows, counts)[is_used].bfloat16())


X, COUNTS, IS_USED = received()
VALUES, SCALES = quantize_groups(X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0]}, r"x must have the shape \[4, capacity, 128\], not \[6, 128\]"),
        ({"x": X[:3]}, "x must have the shape"),
        ({"x": X[..., :64]}, "x must have the shape"),
        ({"x": X.double()}, "x must"),
        ({"x": X[:, :1].expand(-1, 2**22 + 1, -1)}, "lower its capacity"),
        ({"counts": COUNTS.long()}, "counts must.*int32"),
        ({"counts": COUNTS.tolist()}, "counts must"),
        ({"counts": COUNTS.to("meta")}, "counts.*meta"),
        ({"counts": COUNTS[:3]}, r"counts must have the shape \[4\]"),
        ({"expected_rows": -1}, "expected_rows must be a count"),
        ({"expected_rows": COUNTS.sum()}, "expected_rows must be a count.*Python int"),
        ({"x": VALUES}, "give both or neither"),
        ({"scales": SCALES}, "give both or neither"),
        ({"x": VALUES, "scales": SCALES.half()}, "scales must.*float32"),
        ({"x": VALUES, "scales": SCALES[..., 0]}, r"scales must have the shape \[4, 6, 1\]"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        Experts(**WEIGHTS, precision="fp8").batched(**{"x": X, "counts": COUNTS} | change)


@pytest.mark.parametrize("precision", ["bf16", "mxfp4"])
def test_only_an_fp8_layer_takes_an_fp8_dispatch(precision):
    with pytest.raises(ValueError, match=r"needs the precision fp8.*dispatch in bf16"):
        Experts(**WEIGHTS, precision=precision).batched(VALUES, COUNTS, SCALES)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_first_call_checks_every_plan(monkeypatch, precision):
    use(monkeypatch, BatchedBackend)
    layer = Experts(**WEIGHTS, precision=precision)
    monkeypatch.setattr(BatchedBackend, "factor", 1.5)
    for _ in range(2):  # a failed check does not count as done
        with pytest.raises(VerificationError, match="tile=64"):
            layer.batched(X, COUNTS, expected_rows=9)
    monkeypatch.setattr(BatchedBackend, "factor", 1)
    assert torch.equal(layer.batched(X, COUNTS)[IS_USED], as_tokens(layer, X, IS_USED))


def test_verify_always_checks_later_calls(monkeypatch):
    use(monkeypatch, BatchedBackend)
    monkeypatch.setenv("MXFP4_MOE_VERIFY", "always")
    layer = Experts(**WEIGHTS)
    layer.batched(X, COUNTS)
    monkeypatch.setattr(BatchedBackend, "factor", 1.5)
    layer.batched(X, COUNTS, expected_rows=9)  # its plan is still right
    with pytest.raises(VerificationError):
        layer.batched(X, COUNTS, expected_rows=20)


def test_a_layer_on_the_meta_device_gives_the_shape():
    layer = Experts(**WEIGHTS, precision="fp8").to("meta")
    out = layer.batched(*(tensor.to("meta") for tensor in (VALUES, COUNTS, SCALES)))
    assert (out.shape, out.dtype, out.is_meta) == (X.shape, torch.bfloat16, True)


def test_backward_is_refused():
    out = Experts(**WEIGHTS).batched(X.clone().requires_grad_(), COUNTS)
    with pytest.raises(RuntimeError, match="Experts is for inference only"):
        out[IS_USED].sum().backward()


def test_backward_to_the_scales_is_refused():
    out = Experts(**WEIGHTS, precision="fp8").batched(
        VALUES, COUNTS, SCALES.clone().requires_grad_()
    )
    with pytest.raises(RuntimeError, match="Experts is for inference only"):
        out[IS_USED].sum().backward()


def test_an_eager_call_does_not_pay_for_the_op(monkeypatch):
    monkeypatch.delattr(op, "batched_experts")
    assert Experts(**WEIGHTS).batched(X, COUNTS)[IS_USED].isfinite().all()


@pytest.mark.slow
def test_one_compiled_graph_serves_all_counts_and_capacities():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    layer, counter = Experts(**WEIGHTS, precision="fp8"), CompileCounterWithBackend("aot_eager")
    run = torch.compile(layer.batched, fullgraph=True, dynamic=True, backend=counter)
    for counts, capacity in [((2, 0, 6, 1), 6), ((0, 9, 0, 0), 11)]:
        x, counts, is_used = received(counts, capacity)
        values, scales = quantize_groups(x)
        got, expected = (call(values, counts, scales) for call in (run, layer.batched))
        assert torch.equal(got[is_used], expected[is_used])
    assert counter.frame_count == 1


@pytest.mark.on_gpu
def test_the_first_call_cannot_be_captured():
    weights = random_weights(SHAPE, device="cuda")
    layer, x, counts = Experts(**by_name(weights), backend="triton"), X.cuda(), COUNTS.cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = x.clone()  # torch warns of an empty graph
        with pytest.raises(ValueError, match="make one such call before the capture"):
            layer.batched(x, counts)
