from mxfp4_moe_plugin.backends.hopper.direct import DirectPlan
from mxfp4_moe_plugin.backends.hopper.sorted import SortedPlan


def all_plans(layer):
    p = layer.precision
    return [DirectPlan(precision="bf16", gate_up_tiles=1, down_tiles=2),
      SortedPlan(precision=p, block_rows=64, warp_tiles=1, step_lines=2, down_bands=4),
      SortedPlan(precision=p, block_rows=160, warp_tiles=2, step_lines=1, down_bands=4)]


def choose(layer, tokens, top_k):
    return all_plans(layer)[0 if tokens <= 8 else 1 if tokens * top_k / layer.global_experts <= 48 else 2]
