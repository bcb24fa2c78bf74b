"""Comparing a backend's output with the reference, row by row."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from mxfp4_moe_plugin.backends.base import Plan, Rounding
from mxfp4_moe_plugin.backends.reference import evaluate
from mxfp4_moe_plugin.backends.team import Team
from mxfp4_moe_plugin.layer import Batch, Layer, Packed, Weights
from mxfp4_moe_plugin.layouts.base import Layout
from mxfp4_moe_plugin.layouts.plain import PlainLayout

# Relative L2 error of one row; one wrong tile in 28 gives over 0.1. In bf16, rounding gives about
# 0.003. In FP8, sums that differ in their last bits can round an intermediate value the other
# way, by up to an eighth; that gives about 0.02, and more in rows that a few values dominate.
ROW_TOLERANCES = {"bf16": 0.02, "fp8": 0.08, "mxfp4": 0.02}

# In MXFP4 such a flip is far rarer, but moves the value by up to half. So a few rows may be off
# by more, though by less than a lost slot or a wrong expert would make them.
_FLIPPED_SHARE = 0.01
_FLIPPED_TOLERANCE = 0.2

# Tokens and top-k: from one row to many blocks of rows for each expert, and a parallel sort.
_TRIAL_SIZES = ((1, 2), (7, 2), (40, 2), (333, 8))

Expected = dict[tuple[str, Rounding], torch.Tensor]  # by precision and rounding


class VerificationError(RuntimeError):
    """A plan's output differs from the reference."""

    @property
    def finding(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return (
            f"{self.finding}. Report this with your GPU and versions. "
            "MXFP4_MOE_BACKEND=reference is right but slow."
        )


def row_errors(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's relative L2 error: infinite for a stray NaN, 0 where the reference overflows."""
    dtype = torch.finfo(got.dtype)
    comparable = expected.to(got.dtype).isfinite().all(-1)
    distance = (got.double() - expected.double()).norm(dim=-1).nan_to_num(torch.inf, torch.inf)
    # Below its smallest normal number, the output's dtype cannot hold a relative error.
    size = expected.double().norm(dim=-1).clamp_min(dtype.tiny * got.shape[-1] ** 0.5)
    return torch.where(comparable, distance / size, 0)


def expected_outputs(
    layer: Layer, plans: Iterable[Plan], layout: Layout, packed: Packed, batch: Batch
) -> Expected:
    """The reference's output, in each way that any of `plans` may round."""
    return {
        (precision, rounding): evaluate(
            replace(layer, precision=precision), layout, packed, batch, rounding
        )
        for precision, rounding in {key for plan in plans for key in _keys(plan)}
    }


def compare(layer: Layer, plan: Plan, got: torch.Tensor, expected: Expected) -> None:
    """Raise unless every row is right for one of the plan's roundings."""
    candidates = [row_errors(got, expected[key]) for key in _keys(plan)]
    if not any(_is_within_limits(errors, plan.precision) for errors in candidates):
        errors = min(candidates, key=lambda errors: float(errors.median()))
        raise VerificationError(
            f"plan [{plan}] is wrong for {layer.shape}: row {int(errors.argmax())} of {len(got)} "
            f"differs from the reference by {errors.max():.1%} "
            f"(limit {ROW_TOLERANCES[plan.precision]:.0%})"
        )


def _keys(plan: Plan) -> list[tuple[str, Rounding]]:
    return [(plan.precision, rounding) for rounding in plan.roundings]


def _is_within_limits(errors: torch.Tensor, precision: str) -> bool:
    beyond = errors[errors > ROW_TOLERANCES[precision]]
    allowed = 1 + int(_FLIPPED_SHARE * len(errors)) if precision == "mxfp4" else 0
    return len(beyond) <= allowed and bool((beyond <= _FLIPPED_TOLERANCE).all())


class StartupCheck:
    """Keeps a few experts from before packing, so that the check covers the layout as well."""

    def __init__(self, layer: Layer, weights: Weights) -> None:
        device, last = layer.device, layer.shape.experts - 1
        experts = torch.tensor(sorted({0, last // 2, last}), device=device)
        self._layer, self._experts = layer, experts
        self._sample = tuple(tensor[experts] for tensor in weights)

        self._trials: list[tuple[Batch, Expected]] = []
        generator = torch.Generator().manual_seed(0)  # leaves the engine's random state alone
        for size in _TRIAL_SIZES:
            x = torch.randn(size[0], layer.shape.hidden, generator=generator, device="cpu")
            shares = torch.rand(size, generator=generator, device="cpu")
            ids = torch.randint(len(experts), size, generator=generator, device="cpu")
            batch = Batch(x.bfloat16().to(device), shares.float().to(device), ids.to(device))
            self._trials.append((batch, {}))

    def run(self, team: Team, plans: Sequence[Plan], packed: Packed) -> None:
        for batch, expected in self._trials:
            new = [plan for plan in plans if not expected.keys() >= set(_keys(plan))]
            expected |= expected_outputs(self._layer, new, PlainLayout(), self._sample, batch)
            on_all_experts = batch._replace(topk_ids=self._experts[batch.topk_ids])
            for plan in plans:
                out = torch.full_like(batch.x, torch.nan)
                team.run(plan, packed, on_all_experts, out)
                compare(self._layer, plan, out, expected)
