"""Our experts as a part of vLLM's modular kernel, between its dispatch and its combine."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from mxfp4_moe_plugin.layer import Batch

Size = tuple[int, ...]
Run = Callable[[Batch, torch.Tensor], object]


def make_kernel(
    layer: RoutedExperts, quant_config: FusedMoEQuantConfig, run: Run
) -> mk.FusedMoEKernel | None:
    """None without tokens to exchange: the kernel would only reserve an unused workspace."""
    moe = layer.moe_config
    if moe.dp_size == 1 and not moe.moe_parallel_config.use_all2all_kernels:
        return None
    tables = layer._expert_routing_tables()
    return make_moe_kernel(quant_config, moe, Mxfp4MoeExperts, tables, experts_kwargs={"run": run})


class Mxfp4MoeExperts(mk.FusedMoEExpertsModular):
    """`run(batch, out)` brings its own weights: a layout may have more than vLLM's two tensors."""

    expects_unquantized_inputs = True

    def __init__(
        self,
        moe_config: FusedMoEConfig,
        quant_config: FusedMoEQuantConfig,
        run: Run,
    ) -> None:
        super().__init__(moe_config, quant_config)
        self._run = run

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    def moe_problem_size(
        self, a1: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, int, int, int, int]:
        rows = 2 * self.moe_config.intermediate_size_per_partition  # packed shapes do not tell
        return len(w1), len(a1), rows, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(
        self, tokens: int, rows: int, hidden: int, *unused: Any
    ) -> tuple[Size, Size, Size]:
        return (0,), (0,), (tokens, hidden)  # backends allocate their own scratch

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        **unused: Any,
    ) -> None:
        self._run(Batch(hidden_states, topk_weights, topk_ids, expert_map), output)

    @staticmethod
    def _not_an_oracle_candidate(*unused: Any) -> bool:
        """Only our method builds this class, after `options` has refused what it cannot run."""
        return False

    # The base class demands answers for vLLM's own search among its kernels.
    _supports_activation = _supports_current_device = _not_an_oracle_candidate
    _supports_no_act_and_mul = _supports_parallel_config = _not_an_oracle_candidate
    _supports_quant_scheme = _not_an_oracle_candidate
