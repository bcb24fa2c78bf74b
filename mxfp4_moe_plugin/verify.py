"""Comparing a backend's output with the reference, row by row."""

from collections.abc import Sequence

import torch

from mxfp4_moe_plugin.backends.base import Backend, Plan
from mxfp4_moe_plugin.backends.reference import evaluate
from mxfp4_moe_plugin.layer import Batch, Layer, Packed, Weights
from mxfp4_moe_plugin.layouts.plain import PlainLayout

# Relative L2 error of one row; one wrong tile in 28 gives over 0.1. In bf16, rounding gives about
# 0.003. In FP8, sums that differ in their last bits can round an intermediate value the other
# way, by up to an eighth; that gives about 0.02, and more in rows that a few values dominate.
ROW_TOLERANCES = {"bf16": 0.02, "fp8": 0.08, "mxfp4": 0.02}

# Tokens and top-k: from one row to many blocks of rows for each expert, and a parallel sort.
_TRIAL_SIZES = ((1, 2), (7, 2), (40, 2), (333, 8))


class VerificationError(RuntimeError):
    """A plan's output differs from the reference."""


def row_errors(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's relative L2 error: infinite for a stray NaN, 0 where the reference overflows."""
    dtype = torch.finfo(got.dtype)
    comparable = expected.to(got.dtype).isfinite().all(-1)
    distance = (got.double() - expected.double()).norm(dim=-1).nan_to_num(torch.inf, torch.inf)
    # Below its smallest normal number, the output's dtype cannot hold a relative error.
    size = expected.double().norm(dim=-1).clamp_min(dtype.tiny * got.shape[-1] ** 0.5)
    return torch.where(comparable, distance / size, 0)


def compare(layer: Layer, plan: Plan, got: torch.Tensor, expected: torch.Tensor) -> None:
    errors, limit = row_errors(got, expected), ROW_TOLERANCES[plan.precision]
    if errors.numel() and errors.max() > limit:
        raise VerificationError(
            f"plan [{plan}] is wrong for {layer.shape}: row {int(errors.argmax())} of {len(got)} "
            f"differs from the reference by {errors.max():.1%} (limit {limit:.0%}). "
            "Report this with your GPU and versions. MXFP4_MOE_BACKEND=reference is right but slow."
        )


class StartupCheck:
    """Keeps a few experts from before packing, so that the check covers the layout as well."""

    def __init__(self, layer: Layer, weights: Weights) -> None:
        device, last = layer.device, layer.shape.experts - 1
        experts = torch.tensor(sorted({0, last // 2, last}), device=device)
        sample = tuple(tensor[experts] for tensor in weights)

        self._layer = layer
        self._trials: list[tuple[Batch, torch.Tensor]] = []
        generator = torch.Generator().manual_seed(0)  # leaves the engine's random state alone
        for size in _TRIAL_SIZES:
            x = torch.randn(size[0], layer.shape.hidden, generator=generator, device="cpu")
            shares = torch.rand(size, generator=generator, device="cpu")
            ids = torch.randint(len(experts), size, generator=generator, device="cpu")
            batch = Batch(x.bfloat16().to(device), shares.float().to(device), ids.to(device))
            expected = evaluate(layer, PlainLayout(), sample, batch)
            self._trials.append((batch._replace(topk_ids=experts[batch.topk_ids]), expected))

    def run(self, backend: Backend, plans: Sequence[Plan], packed: Packed) -> None:
        for plan in plans:
            for batch, expected in self._trials:
                out = torch.full_like(batch.x, torch.nan)
                backend.run(plan, packed, batch, out)
                compare(self._layer, plan, out, expected)
