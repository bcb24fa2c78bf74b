"""The GEMMs and activations. A tile finds its expert by its own position, as on the GPU."""

import re
from collections import defaultdict

import torch

from tests.backends.aiter.model.memory import read_expert, read_rows, unwritten
from tests.backends.aiter.model.sorts import quantise

SILU, PER_1X32 = 0, 3


def products(values, scales, w, w_scale, sort, top_k, tile, block=None):
    """For each expert that some tile reads: sorted positions, tokens, slots and rows @ w.T."""
    ids, experts, counts = sort
    tile_m, tile_n, tile_k = tile
    assert w.shape[1] % tile_n == 0 and w.shape[2] * 2 % tile_k == 0, "reads outside the weights"
    block = block or tile_m
    experts, tokens = experts.tolist(), len(values)
    tiles = min(len(experts), tokens * top_k) if block == tile_m else len(experts) * block // tile_m
    rows_of = defaultdict(list)
    for first in range(0, min(tiles * tile_m, int(counts[0])), tile_m):
        if (expert := experts[first // block]) < len(w):
            rows_of[expert] += range(first, min(first + tile_m, len(ids)))
    for expert, rows in rows_of.items():
        positions = torch.tensor(rows)
        positions = positions[ids[positions] & 0xFFFFFF < tokens]
        token, slot = ids[positions].long() & 0xFFFFFF, ids[positions].long() >> 24
        inputs = read_rows(
            values, scales, token if values.ndim == 2 else token * top_k + slot, positions
        )
        yield positions, token, slot, inputs @ read_expert(w, w_scale, expert).T


def accumulate(out, weights, results):
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    for positions, token, _, rows in results:
        out.index_add_(0, token, (rows * weights[positions, None]).bfloat16())


def activation_of(rows, act="silu", limit=None, beta=1.0, linear_beta=1.0):
    gate, up = rows.float().chunk(2, -1)
    limit = limit or (7.0 if act == "swiglu" else torch.inf)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if act == "swiglu":
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    if act == "situv2":
        return (
            beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
        )
    assert act == "silu"
    return gate * gate.sigmoid() * up


def silu_and_mul(a):
    a.out.copy_(activation_of(a.input, limit=a.limit).view(a.out.shape))


def swiglu_and_mul(a):
    a.out.copy_(activation_of(a.input, "swiglu").view(a.out.shape))


def ck_tile(name, w, quant_type, activation):
    assert getattr(w, "is_shuffled", False), "runs the kernels for plain weights"
    assert (quant_type.value, activation.value) == (PER_1X32, SILU)
    m, n, k_bytes = map(int, re.search(r"_\d+x(\d+)x(\d+)x(\d+)_", name).groups())
    return m, n, 2 * k_bytes


def ck_moe_stage1_fwd(a):
    assert a.splitk in (0, 1) and a.dst_type == a.out.dtype == torch.bfloat16
    m, n, k = ck_tile(a.kernelName, a.w1, a.quant_type, a.activation)
    operands = (a.hidden_states, a.a1_scale, a.w1, a.w1_scale, sort_of(a), a.topk)
    for _, token, slot, rows in products(*operands, (m, 2 * n, k)):
        a.out[token, slot] = activation_of(rows).bfloat16()
    return a.out


def ck_moe_stage2_fwd(a):
    tile = ck_tile(a.kernelName, a.w2, a.quant_type, a.activation)
    operands = (a.inter_states, a.a2_scale, a.w2, a.w2_scale, sort_of(a), a.topk)
    accumulate(a.out, a.sorted_weights, products(*operands, tile))
    return a.out


def cktile_products(a, splits):
    tile = (a.block_m, {16: 128, 32: 256, 64: 256}[a.block_m], 256 * splits)
    sort = (a.sorted_ids, a.sorted_expert_ids, a.max_token_ids)
    assert a.activation in (0, 2), "has no such instance"
    return products(a.XQ, None, a.WQ, a.w_scale, sort, a.topk, tile)


def moe_cktile2stages_gemm1(a):
    assert a.split_k > 1, "takes gate and up to be interleaved"
    for _, token, slot, rows in cktile_products(a, a.split_k):
        for _ in range(a.split_k):  # each adds its part in bf16
            a.Y.index_add_(0, token * a.topk + slot, (rows / a.split_k).bfloat16())


def moe_cktile2stages_gemm2(a):
    accumulate(a.Y, a.topk_weight, cktile_products(a, 1))


def flydsl_moe_stage1(a):
    assert (a.a_dtype, a.b_dtype, a.gate_mode) == ("fp4", "fp4", "separated")
    tile = (a.tile_m, 2 * a.tile_n, a.tile_k * a.k_wave)
    result = unwritten(len(a.a), a.topk, a.w1.shape[1] // 2, dtype=torch.float32)
    for _, token, slot, rows in products(
        a.a, a.a1_scale, a.w1, a.w1_scale, sort_of(a), a.topk, tile
    ):
        result[token, slot] = activation_of(
            rows, a.act, a.swiglu_limit, a.situ_beta, a.situ_linear_beta
        )
    if a.out_dtype == "bf16":
        return a.out.copy_(result)
    assert a.out_dtype == "fp4" and a.out is None
    codes, scales = quantise(
        result.flatten(0, 1), "nearest", a.sorted_token_ids, a.num_valid_ids, len(a.a)
    )
    return codes.view(len(a.a), a.topk, -1), scales


def flydsl_moe_stage2(a):
    assert (a.a_dtype, a.b_dtype, a.out_dtype) == ("fp4", "fp4", "bf16")
    operands = (a.inter_states, a.a2_scale, a.w2, a.w2_scale, sort_of(a), a.topk)
    results = products(*operands, (a.tile_m, a.tile_n, a.tile_k), a.sort_block_m)
    if a.mode == "atomic":
        accumulate(a.out, a.sorted_weights, results)
        return a.out
    slots = unwritten(len(a.out), a.topk, a.out.shape[1], dtype=torch.bfloat16)
    for positions, token, slot, rows in results:
        slots[token, slot] = (rows * a.sorted_weights[positions, None]).bfloat16()
    if a.expert_mask is not None:
        slots[a.expert_mask[a.topk_ids] == 0] = 0
    return a.out.copy_(slots.float().sum(1))


def sort_of(a):
    return a.sorted_token_ids, a.sorted_expert_ids, a.num_valid_ids
