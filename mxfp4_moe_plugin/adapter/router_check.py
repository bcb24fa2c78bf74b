"""Compares our router's kernels with an engine's own, before they take its place."""

from collections.abc import Callable

import torch

from mxfp4_moe_plugin.adapter.block_check import trial_input
from mxfp4_moe_plugin.core.routing import Routing, RoutingRule

_TRIAL_TOKENS = 1024  # among DeepSeek-V3's experts, only about a fifth have no near tie
_TOLERANCE = 0.02  # of a row's relative L2 error: a few roundings to bf16

Route = Callable[[torch.Tensor], Routing]  # of the logits


def choose_alike(
    ours: Route, theirs: Route, rule: RoutingRule, bias: torch.Tensor | None, like: torch.Tensor
) -> bool:
    """On the tokens whose experts no rounding can change."""
    logits = trial_input(_TRIAL_TOKENS, rule.experts, like)
    got, expected, is_clear = ours(logits), theirs(logits), rule.is_clear(logits, bias)
    if got.ids.shape != expected.ids.shape or not is_clear.any():
        return False
    ids = 1 + int(max(got.ids.max(), expected.ids.max()))  # shared experts have some too
    return are_close(got.dense(ids)[is_clear], expected.dense(ids)[is_clear])


def are_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    errors = (got.float() - expected).norm(dim=1)
    return bool((errors <= _TOLERANCE * expected.float().norm(dim=1)).all())
