"""The layer in plain PyTorch: its meaning, and the CPU path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4_moe_plugin.activation import activate
from mxfp4_moe_plugin.backends.base import Backend, Plan
from mxfp4_moe_plugin.layer import Batch, Layer, Packed
from mxfp4_moe_plugin.layouts.base import Layout
from mxfp4_moe_plugin.layouts.plain import PlainLayout
from mxfp4_moe_plugin.mxfp4 import dequantize, quantize

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def _round_to_fp8(rows: torch.Tensor) -> torch.Tensor:
    top = rows.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return (rows * (top.reciprocal() * _FP8_MAX)).to(torch.float8_e4m3fn).float() * (top / _FP8_MAX)


# How each precision rounds the rows that enter a GEMM.
_ROUNDINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bf16": lambda rows: rows.bfloat16().float(),
    "fp8": _round_to_fp8,
    "mxfp4": lambda rows: dequantize(*quantize(rows, "even")),
}


def is_capturing(x: torch.Tensor) -> bool:
    """Whether a CUDA graph is capturing, which `evaluate` cannot run under."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def evaluate(layer: Layer, layout: Layout, packed: Packed, batch: Batch) -> torch.Tensor:
    """The layer's output in float32. Only the experts that are hit are decoded, one at a time."""
    round_rows = _ROUNDINGS[layer.precision]
    shares, ids = batch.local_routing(layer.shape.experts)
    with torch.no_grad(), torch.autocast(layer.device.type, enabled=False):
        x = round_rows(batch.x.float())
        out = torch.zeros_like(x, memory_format=torch.contiguous_format)
        for expert in ids[ids >= 0].unique().tolist():
            weights = layout.unpack(tuple(tensor[expert, None] for tensor in packed), layer.shape)
            w13, w13_scale, w2, w2_scale = (tensor[0] for tensor in weights)
            # A token may name an expert twice. Merging its slots keeps the sum's order fixed.
            hits = ids == expert
            tokens = hits.any(-1).nonzero().flatten()
            share = shares.where(hits, 0).sum(-1, keepdim=True)[tokens]

            gate, up = (x[tokens] @ dequantize(w13, w13_scale).T).chunk(2, -1)
            intermediate = activate(layer.activation, gate, up).bfloat16().float()
            out[tokens] += share * (round_rows(intermediate) @ dequantize(w2, w2_scale).T)
    return out


@dataclass(frozen=True, kw_only=True)
class ReferencePlan(Plan):
    backend = "reference"


class ReferenceBackend(Backend):
    name = "reference"
    revision = 1
    capturable = False
    max_top_k = 1024
    layout = PlainLayout()

    @classmethod
    def why_not(cls, layer: Layer) -> str | None:
        return None

    @classmethod
    def make_plan(cls, precision: str, choices: dict[str, Any]) -> Plan:
        return ReferencePlan(precision=precision, **choices)

    def default_plans(self) -> Sequence[Plan]:
        return [ReferencePlan(precision=self.layer.precision)]

    def default_plan(self, tokens: int, top_k: int) -> Plan:
        return self.default_plans()[0]

    def prepare(self, plans: Sequence[Plan]) -> None:
        """There is nothing to compile."""

    def run(self, plan: Plan, packed: Packed, batch: Batch, out: torch.Tensor) -> None:
        if is_capturing(batch.x):
            raise ValueError(
                "the reference backend reads ids on the host, so a CUDA graph cannot capture it; "
                "run it eagerly or choose another backend"
            )
        out.copy_(evaluate(self.layer, self.layout, packed, batch))
