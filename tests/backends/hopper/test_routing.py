"""Ids that real engines send: padding, repeats, other ranks' experts and garbage."""

import pytest
import torch

from mxfp4_moe_plugin.layer import Batch, Shape
from tests.backends.hopper.harness import GPU, Bench, random_batch

pytestmark = pytest.mark.gpu

SHAPE = Shape(32, 256, 128)
TOKENS = pytest.mark.parametrize("tokens", [1, 6, 70, 700])


@pytest.fixture(scope="module")
def bench(precision):
    return Bench(SHAPE, precision)


@TOKENS
@pytest.mark.parametrize(
    "padded", [(slice(None),), (slice(None, None, 2),), (0, 1)], ids=["all", "half", "one slot"]
)
def test_padding_adds_nothing(bench, tokens, padded):
    batch = random_batch(SHAPE, tokens, 4)
    batch.topk_ids[padded] = -1
    batch.topk_weights[padded] = torch.nan
    before = [tensor.clone() for tensor in batch[:3]]
    bench.check(batch)
    torch.testing.assert_close(list(batch[:3]), before, rtol=0, atol=0, equal_nan=True)


@TOKENS
@pytest.mark.parametrize("mapped", [False, True])
def test_ids_out_of_range_add_nothing(bench, tokens, mapped):
    batch = random_batch(SHAPE, tokens, 8)
    ids = batch.topk_ids.long()
    ids[:, :6] = torch.tensor([32, 255, -2, 2**32 + 1, -(2**32) + 1, 2**62])
    expert_map = torch.arange(32, dtype=torch.int32, device=GPU).flip(0) if mapped else None
    bench.check(batch._replace(topk_ids=ids, expert_map=expert_map))


@TOKENS
def test_one_rank_of_four(bench, tokens):
    expert_map = torch.full((128,), -1, dtype=torch.int32, device=GPU)
    expert_map[3::4] = torch.arange(32).flip(0)  # the last is local, which id -1 must not reach
    batch = random_batch(Shape(128, 256, 128), tokens, 4)._replace(expert_map=expert_map)
    batch.topk_ids[:, 3] = -1
    bench.check(batch)
    bench.check(batch._replace(topk_ids=batch.topk_ids & ~1))  # nothing is local


@TOKENS
def test_every_slot_names_one_expert(bench, tokens):
    batch = random_batch(SHAPE, tokens, 8)
    batch.topk_ids.fill_(31)
    bench.check(batch)


@pytest.mark.parametrize("tokens", [6, 70, 700])
def test_a_nan_stays_in_its_row(bench, tokens):
    batch = random_batch(SHAPE, tokens, 8)
    clean = bench.outputs(batch)
    batch.x[0, 17] = torch.nan
    batch.topk_ids[0] = 0
    for got, expected in zip(bench.outputs(batch), clean, strict=True):
        assert got[0].isnan().all()
        assert torch.equal(got[1:], expected[1:])


@TOKENS
def test_a_shared_expert_is_one_more_slot(bench, tokens):
    batch = random_batch(SHAPE, tokens, 8)
    batch.topk_ids[:, -1], batch.topk_weights[:, -1] = 31, 0.4
    routed = Batch(batch.x, batch.topk_weights[:, :-1], batch.topk_ids[:, :-1], shared_weight=0.4)
    assert all(map(torch.equal, bench.outputs(routed), bench.outputs(batch)))


def test_zero_tokens(bench):
    assert all(out.shape == (0, 256) for out in bench.outputs(random_batch(SHAPE, 0, 4)))


def test_strided_and_misaligned_inputs(bench):
    batch = random_batch(SHAPE, 20, 8)
    x, shares, ids = batch[:3]
    bench.check(batch._replace(topk_weights=shares[:, ::2].half(), topk_ids=ids[:, 4:]))
    bench.check(batch._replace(x=x.T.contiguous().T))
    bench.check(batch._replace(x=torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)))


@TOKENS
def test_output_may_overwrite_x(bench, tokens):
    batch = random_batch(SHAPE, tokens, 4)
    for plan, expected in zip(bench.plans, bench.outputs(batch), strict=True):
        x = batch.x.clone()
        bench.backend.run(plan, bench.packed, batch._replace(x=x), x)
        assert torch.equal(x, expected)
