"""A layer's call as a custom op, which is what compilers, tracers and autograd see of it."""

import hashlib
from typing import Any

import torch

from mxfp4_moe_plugin.core.batch import Batch
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.masked import MaskedBatch
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.core.weights import ROLES, Packed
from mxfp4_moe_plugin.dispatch.dispatcher import Dispatcher

_DISPATCHERS: dict[str, Dispatcher] = {}  # they own no weights


def register(dispatcher: Dispatcher, settings: Settings) -> str:
    """The key by which the op finds a dispatcher that has started.

    A graph holds it as a constant. It is a digest of all that decides the kernels, so equal layers
    share a graph, and a cached graph means the same in every process.
    """
    described = repr((dispatcher.layer, settings)).encode() + settings.plans_content
    key = hashlib.sha256(described).hexdigest()[:16]
    _DISPATCHERS[key] = dispatcher
    return key


def is_traced() -> bool:
    """Whether something records ops. It would miss the kernels of a call that bypassed ours."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


@torch.library.custom_op("mxfp4_moe::experts", mutates_args=())
def experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    packed: list[torch.Tensor],
    key: str,
) -> torch.Tensor:
    """`packed` is `Packed.tensors()`."""
    dispatcher, weights = _look_up(key, packed)
    return dispatcher.run(weights, Batch(x, topk_weights, topk_ids, expert_map))


@torch.library.custom_op("mxfp4_moe::batched_experts", mutates_args=())
def batched_experts(
    x: torch.Tensor,
    counts: torch.Tensor,
    scales: torch.Tensor | None,
    expected_rows: int | None,
    packed: list[torch.Tensor],
    key: str,
) -> torch.Tensor:
    dispatcher, weights = _look_up(key, packed)
    return dispatcher.run_batched(weights, MaskedBatch(x, counts, scales, expected_rows))


def _look_up(key: str, packed: list[torch.Tensor]) -> tuple[Dispatcher, Packed]:
    if key not in _DISPATCHERS:
        raise UsageError(
            "this graph was made for an Experts that this process lacks; first create one with the "
            "same sizes and options, on the same GPU and with the same MXFP4_MOE_* variables"
        )
    dispatcher = _DISPATCHERS[key]
    names = (role.name for role in ROLES if role in dispatcher.packed_sizes)
    by_role = dict(zip(names, packed, strict=True))
    return dispatcher, Packed(layout=dispatcher.layout.name, **by_role)


@torch.library.custom_op("mxfp4_moe::refuse_backward", mutates_args=())
def _refuse_backward(gradient: torch.Tensor, columns: int) -> torch.Tensor:
    """An op, since torch.compile traces the backward pass even of a call that never runs one."""
    raise NotImplementedError(
        "Experts is for inference only, and has no backward pass; call it under torch.no_grad(), "
        "or detach its inputs if no gradient is to flow through it"
    )


def _remember_sizes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, topk_weights, _, _, packed, _ = inputs
    ctx.top_k, ctx.packed_tensors = topk_weights.shape[1], len(packed)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    of_x = _refuse_backward(gradient, gradient.shape[1])
    return (
        of_x,
        _refuse_backward(gradient, ctx.top_k),
        None,
        None,
        [None] * ctx.packed_tensors,
        None,
    )


def _remember_tensors(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, _, scales, _, packed, _ = inputs
    ctx.lines, ctx.packed_tensors = None if scales is None else scales.shape[-1], len(packed)


def _batched_backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    of_x = _refuse_backward(gradient, gradient.shape[-1])
    of_scales = None if ctx.lines is None else _refuse_backward(gradient, ctx.lines)
    return of_x, None, of_scales, None, [None] * ctx.packed_tensors, None


batched_experts.register_fake(
    lambda x, counts, scales, *others: x.new_empty(
        x.shape, dtype=MaskedBatch(x, counts, scales).out_dtype
    )
)
batched_experts.register_autograd(_batched_backward, setup_context=_remember_tensors)
experts.register_fake(lambda x, *others: x.new_empty(x.shape))
experts.register_autograd(_backward, setup_context=_remember_sizes)
_refuse_backward.register_fake(
    lambda gradient, columns: gradient.new_empty(*gradient.shape[:-1], columns)
)
