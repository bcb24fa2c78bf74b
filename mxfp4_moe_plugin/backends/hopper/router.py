"""The router's kernels: the gate's GEMM for a few tokens, and the top-k.

Both let the next kernel start at once, so the experts' first is resident when its ids arrive.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch

from mxfp4_moe_plugin.backends.base import aligned
from mxfp4_moe_plugin.backends.cuda import cache
from mxfp4_moe_plugin.backends.cuda.driver import (
    ArgumentBlock,
    Kernel,
    Launch,
    LaunchSequence,
    Module,
)
from mxfp4_moe_plugin.backends.cuda.nvrtc import Source
from mxfp4_moe_plugin.backends.hopper.source import MAX_TOP_K, source_of
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.hardware import Gpu
from mxfp4_moe_plugin.core.routing import Routing, RoutingRule

MAX_EXPERTS = 1024  # a lane then holds 32
GATE_MAX_TOKENS = 32
_GATE_MAX_HIDDEN = 16384  # all of a thread's loads stay in registers
_TOP_K_KERNELS = {
    torch.bfloat16: "top_k_bf16",
    torch.float16: "top_k_fp16",
    torch.float32: "top_k_fp32",
}
_TOKENS_PER_BLOCK = 4  # one warp for each of an SM's schedulers
_CLUSTER, _TILE_EXPERTS, _TILE_TOKENS = 8, 16, 16


class TopKArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "bias", "is_padding", "weights", "ids")),
        ("row_stride", ctypes.c_int64),
        ("tokens", ctypes.c_int),
    )


class GateArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weights", "logits")),
        ("tokens", ctypes.c_int),
    )


class TopK:
    def __init__(self, rule: RoutingRule, gpu: Gpu, cache_folder: Path | None) -> None:
        self.rule, self._arguments = rule, ArgumentBlock(TopKArgs)
        module = _load(self.source(rule), gpu, cache_folder)
        self._launches = {dtype: _by_grid(module, name) for dtype, name in _TOP_K_KERNELS.items()}

    @staticmethod
    def why_not(rule: RoutingRule) -> str | None:
        if rule.experts > MAX_EXPERTS or rule.top_k > MAX_TOP_K:
            return f"it has over {MAX_EXPERTS} experts, or chooses over {MAX_TOP_K}"
        if rule.scoring == "softmax" and (rule.has_bias or rule.groups > 1):
            return "it has a softmax with a bias or with groups"
        size, spare = divmod(rule.experts, rule.groups)
        if spare or 32 % rule.groups or rule.kept_groups * size < rule.top_k:
            return f"it has {rule.groups} groups of {rule.experts} experts"
        if rule.groups > 1 and (size < 2 or not rule.has_bias):
            return "its groups count their best expert alone"
        return None

    @staticmethod
    def source(rule: RoutingRule) -> Source:
        constants = {
            "EXPERTS": rule.experts,
            "TOP_K": rule.top_k,
            "SIGMOID": rule.scoring == "sigmoid",
            "RENORMALIZE": bool(rule.renormalize),
            "SCALE": float(rule.scale),
            "HAS_BIAS": rule.has_bias,
            "GROUPS": rule.groups,
            "KEPT_GROUPS": rule.kept_groups,
            "TOKENS_PER_BLOCK": _TOKENS_PER_BLOCK,
        }
        return source_of("router/top_k.cu", constants, [TopKArgs])

    def __call__(
        self,
        logits: torch.Tensor,
        bias: torch.Tensor | None = None,
        is_padding: torch.Tensor | None = None,
    ) -> Routing:
        """`bias` is float32 and `is_padding` bool, both dense. Padding gets id -1 and weight 0."""
        tokens, size = len(logits), (len(logits), self.rule.top_k)
        if logits.shape != (tokens, self.rule.experts):
            raise UsageError(f"expected {self.rule.experts} logits a token, not {logits.shape}")
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        weights = logits.new_empty(size, dtype=torch.float32)
        ids = logits.new_empty(size, dtype=torch.int32)
        if tokens:
            tensors = logits, bias, is_padding, weights, ids
            pointers = [0 if each is None else each.data_ptr() for each in tensors]
            launch = self._launches[logits.dtype](math.ceil(tokens / _TOKENS_PER_BLOCK), 1)
            launch(self._arguments.fill(*pointers, logits.stride(0), tokens))
        return Routing(weights, ids)


class Gate:
    """`linear(x, weights)` in bf16."""

    def __init__(self, experts: int, hidden: int, gpu: Gpu, cache_folder: Path | None) -> None:
        self._experts, self._arguments = experts, ArgumentBlock(GateArgs)
        module = _load(self.source(experts, hidden), gpu, cache_folder)
        self._launch = _by_grid(module, "gate", _CLUSTER)

    @staticmethod
    def takes(weights: torch.Tensor) -> bool:
        hidden = weights.shape[1]
        return weights.dtype == torch.bfloat16 and hidden % 8 == 0 and hidden <= _GATE_MAX_HIDDEN

    @staticmethod
    def source(experts: int, hidden: int) -> Source:
        constants = {
            "EXPERTS": experts,
            "HIDDEN": hidden,
            "CLUSTER": _CLUSTER,
            "TILE_EXPERTS": _TILE_EXPERTS,
            "TILE_TOKENS": _TILE_TOKENS,
        }
        return source_of("router/gate.cu", constants, [GateArgs])

    def __call__(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """For one token or more."""
        x, weights, logits = aligned(x), aligned(weights), x.new_empty(len(x), self._experts)
        tiles = math.ceil(self._experts / _TILE_EXPERTS), math.ceil(len(x) / _TILE_TOKENS)
        block = self._arguments.fill(x.data_ptr(), weights.data_ptr(), logits.data_ptr(), len(x))
        self._launch(_CLUSTER * tiles[0], tiles[1])(block)
        return logits


def _load(source: Source, gpu: Gpu, folder: Path | None) -> Module:
    return Module(cache.cached_cubin(source, folder or cache.default_folder()), gpu)


def _by_grid(module: Module, name: str, cluster: int = 1) -> Callable[[int, int], LaunchSequence]:
    kernel = Kernel(module, name, pdl=True)
    return functools.lru_cache(1024)(
        lambda *grid: LaunchSequence(module, [Launch(kernel, grid, cluster)])
    )
