"""The public MoE layer."""

from collections.abc import Sequence

import torch

from mxfp4_moe_plugin.backends.base import Plan
from mxfp4_moe_plugin.core.activation import Activation
from mxfp4_moe_plugin.core.batch import Batch
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.masked import MaskedBatch
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.core.weights import Role, Weights, roles_of
from mxfp4_moe_plugin.dispatch import op
from mxfp4_moe_plugin.dispatch.module import PackedModule, checked_map, checked_tensor
from mxfp4_moe_plugin.layouts import aiter

_SILU = Activation("silu")


class Experts(PackedModule):
    """The routed experts of one MoE layer, on the device of their weights. For inference only.

    The weights are copied, so the arguments may be freed. Kernels are compiled and checked
    here; calls never sync with the host, so a CUDA graph can capture them.

    Its `state_dict` is in the plain layout, under the names of these arguments.

    Args:
        w13: gate and up codes `[E, 2I, H/2]`, gate rows first.
        w13_scale: their scales `[E, 2I, H/32]`.
        w2: down codes `[E, H, I/2]`.
        w2_scale: their scales `[E, H, I/32]`.
        w13_bias: `[E, 2I]`, gate first, added before the activation.
        w2_bias: `[E, H]`, added before the routing weight multiplies. Under tensor parallelism,
            give it to one rank only.
        layout: "plain", or "aiter" for codes from `shuffle_weight(w, (16, 16))` and scales from
            `e8m0_shuffle` of all experts' rows stacked.
        precision: of the GEMMs' inputs: "bf16", "fp8" or "mxfp4".
        activation: what joins gate and up.
        expert_map: for each global expert id, its index in these weights or -1.
        backend: a backend's name, or "auto": `MXFP4_MOE_BACKEND`, else the fastest.
    """

    def __init__(
        self,
        w13: torch.Tensor,
        w13_scale: torch.Tensor,
        w2: torch.Tensor,
        w2_scale: torch.Tensor,
        *,
        w13_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        layout: str = "plain",
        precision: str = "bf16",
        activation: Activation = _SILU,
        expert_map: torch.Tensor | Sequence[int] | None = None,
        backend: str = "auto",
    ) -> None:
        if layout not in ("plain", "aiter"):
            raise UsageError(f"layout must be plain or aiter, not {layout!r}")
        if not isinstance(backend, str):
            raise UsageError(f"backend must be a backend's name or auto, not {backend!r}")
        shape = Shape.of(w13, has_bias=w13_bias is not None or w2_bias is not None)
        given = _checked_weights(
            Weights(w13, w13_scale, w2, w2_scale, w13_bias, w2_bias), shape, layout
        )
        super().__init__(shape, precision, activation, backend)
        self._settle(given, checked_map(expert_map, shape.experts), w13.device, layout)

    def forward(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's experts, as a new `[tokens, H]` tensor of x's dtype.

        An id of -1, out of range or on another rank adds nothing.
        """
        packed, expert_map = self._packed(), self._buffers["expert_map"]
        if not op.is_traced():
            batch = Batch(x, topk_weights, topk_ids, expert_map)
            # The op costs more than the launches do.
            if not (_needs_gradient(x, topk_weights) or packed.w13.is_meta):
                return self._dispatcher.run(packed, batch)
            batch.check(self._dispatcher.layer)
        return op.experts(x, topk_weights, topk_ids, expert_map, packed.tensors(), self._key)

    def batched(
        self,
        x: torch.Tensor,
        counts: torch.Tensor,
        scales: torch.Tensor | None = None,
        *,
        expected_rows: int | None = None,
    ) -> torch.Tensor:
        """Each row's unweighted result, as a new tensor of x's shape. Unused rows are unspecified.

        The first call compiles and checks its kernels, so make it before capturing a CUDA graph.

        Args:
            x: `[E, capacity, H]`. Expert e's rows are `x[e, :counts[e]]`; the others are ignored.
            counts: int32 `[E]`, clamped to 0 and the capacity.
            scales: float32 `[E, capacity, H/128]`, if x is e4m3. The result is then bf16.
            expected_rows: about the sum of `counts`. It chooses the plan, and limits nothing.
        """
        packed, batch = self._packed(), MaskedBatch(x, counts, scales, expected_rows)
        if not op.is_traced():
            if not (_needs_gradient(x, scales) or packed.w13.is_meta):
                return self._dispatcher.run_batched(packed, batch)
            batch.check(self._dispatcher.layer)
        return op.batched_experts(x, counts, scales, expected_rows, packed.tensors(), self._key)

    def plan(self, tokens: int, top_k: int) -> Plan:
        """The plan of such a call. Its `backend`, `precision` and `str()` are public."""
        if not (isinstance(tokens, int) and isinstance(top_k, int)) or tokens < 0:
            raise UsageError(f"tokens and top_k must be counts, not {tokens!r} and {top_k!r}")
        return self._dispatcher.plan(tokens, top_k)


def _needs_gradient(x: object, factors: object) -> bool:
    return torch.is_grad_enabled() and (
        getattr(x, "requires_grad", False) or getattr(factors, "requires_grad", False)
    )


def _checked_weights(given: Weights, shape: Shape, layout: str) -> Weights:
    """`given` as we hold it, in the plain sizes. Shuffled scales come back unshuffled."""

    def checked(role: Role) -> torch.Tensor:
        name, size = role.name, role.size(shape)
        if role.is_bias and given.of(role) is None:  # the kernels add both or neither
            return given.w13.new_zeros(size, dtype=torch.float32)
        tensor = role.as_held(given.of(role))
        if tensor.device != given.w13.device:
            raise UsageError(f"{name} is on {tensor.device}; move it to {given.w13.device}")
        if role.is_scale and layout == "aiter":
            # Engines view shuffled scales as [E, N, -1], which leaves their bytes in place.
            stacked = tensor.flatten(0, 1) if tensor.ndim == 3 else tensor
            try:
                tensor = aiter.unshuffle_scale(stacked, size[0] * size[1], size[2]).view(size)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
        return checked_tensor(role, tensor, shape)

    return Weights.build(checked, roles_of(shape))
