"""How a router turns a token's logits into its experts and their weights."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

_ROUNDING = 2**-7  # of a biased score, which an engine may hold in bf16


class Routing(NamedTuple):
    weights: torch.Tensor  # float32 [tokens, top_k]
    ids: torch.Tensor  # int32 [tokens, top_k]

    def dense(self, experts: int) -> torch.Tensor:
        """`[tokens, experts]`, so that the order of the slots does not show."""
        weights = self.weights.float() * (self.ids >= 0)
        zeros = weights.new_zeros(len(weights), experts)
        return zeros.scatter_add(1, self.ids.long().clamp_min(0), weights)


@dataclass(frozen=True)
class RoutingRule:
    """The best `top_k` scores win. A bias counts in that choice, but not in the weights.

    With groups, only the best `kept_groups` compete. A group counts the sum of its best two.
    """

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    has_bias: bool = False
    groups: int = 1
    kept_groups: int = 1

    def is_clear(self, logits: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """For each token, whether rounding cannot change its experts."""
        if self.scoring == "softmax":
            return _lead(logits.float(), self.top_k) > 0
        scores = logits.float().sigmoid() + (0 if bias is None else bias)
        if self.kept_groups >= self.groups:
            return _lead(scores, self.top_k) > _ROUNDING
        grouped = scores.unflatten(1, (self.groups, -1))
        sums = grouped.topk(2).values.sum(-1)
        is_kept = sums >= sums.topk(self.kept_groups).values[:, -1:]
        rivals = grouped.where(is_kept.unsqueeze(2), -torch.inf).flatten(1)
        has_clear_groups = _lead(sums, self.kept_groups) > 2 * _ROUNDING
        return has_clear_groups & (_lead(rivals, self.top_k) > _ROUNDING)


def _lead(scores: torch.Tensor, winners: int) -> torch.Tensor:
    """Of the last winner over the first loser, if there is one."""
    best = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(winners + 1).values
    return best[:, -2] - best[:, -1]
