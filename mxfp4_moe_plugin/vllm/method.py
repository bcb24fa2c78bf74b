"""The quantization method of a layer's MXFP4 routed experts."""

import functools
from types import MethodType
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    mxfp4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

from mxfp4_moe_plugin.checkpoint.loading import ExpertLoader, Part, StoredLayer, padded_share
from mxfp4_moe_plugin.dispatch import Dispatcher, shared_dispatcher
from mxfp4_moe_plugin.layer import Batch, Layer, Shape
from mxfp4_moe_plugin.settings import Settings
from mxfp4_moe_plugin.vllm import options, parameters
from mxfp4_moe_plugin.vllm.modular import Mxfp4MoeExperts

logger = init_logger("vllm.mxfp4_moe")  # vLLM prints only the loggers below its own

_PROJECTION_OF_SHARD = {"w1": "gate", "w3": "up", "w2": "down"}


class Mxfp4MoeMethod(FusedMoEMethodBase):
    """Loads, checks, packs and runs one layer. vLLM routes, scales and sums across ranks."""

    supports_eplb = True  # all that belongs to an expert is one row of each parameter

    dispatcher: Dispatcher
    loader: ExpertLoader

    def __init__(self, moe: FusedMoEConfig, stored_layout: str, settings: Settings) -> None:
        super().__init__(moe)
        self._stored_layout = stored_layout
        self._settings = settings

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:
        share = padded_share(self.moe.intermediate_size, self.moe.tp_size)
        return super().maybe_roundup_sizes(hidden_size, share, act_dtype, moe_parallel_config)

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        config = get_current_vllm_config()
        options.refuse_unsupported(layer, config)
        self.loader = _make_loader(layer, self._stored_layout)
        self._expects_dummy_weights = config.load_config.load_format == "dummy"

        precision = self._settings.precision
        description = Layer(
            Shape(num_experts, hidden_size, intermediate_size_per_partition),
            layer.global_num_experts,
            torch.empty(0).device,  # vLLM's default device, with the index that its config lacks
            "bf16" if precision == "auto" else precision,
            options.activation_of(self.moe),
        )
        self.dispatcher = shared_dispatcher(description, self._settings)
        options.refuse_uncapturable(self.dispatcher.backend, config)
        self.dispatcher.plan(1, layer.top_k)  # refuses too large a top-k before loading starts

        # vLLM's reload records can drop their reference to a layer only from a bound method.
        parameters.register_plain(layer, self.dispatcher.allocate(), MethodType(_load, layer))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.loader.has_begun or not self._expects_dummy_weights:
            self.loader.finish()
        self._expects_dummy_weights = False  # a reload brings real ones

        packed = self.dispatcher.load(parameters.plain_weights(layer))
        parameters.store_packed(layer, self.dispatcher.backend.layout, packed)
        _announce(self.dispatcher, layer.top_k, self.moe.max_num_tokens * self.moe.dp_size)

        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        # Without tokens to exchange, the modular kernel would only reserve an unused workspace.
        if self.moe.dp_size > 1 or self.moe.moe_parallel_config.use_all2all_kernels:
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                Mxfp4MoeExperts,
                layer._expert_routing_tables(),
                experts_kwargs={"run": functools.partial(self._run, layer)},
            )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Tells vLLM to hand over activations unquantised. The scales stay our own affair."""
        return mxfp4_w4a16_moe_quant_config(w1_scale=None, w2_scale=None)

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return _opaque_apply(x, topk_weights, topk_ids, layer.layer_name)
        if self.moe_kernel is None:
            return self._run(layer, Batch(x, topk_weights, topk_ids, layer.expert_map))
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _run(
        self, layer: RoutedExperts, batch: Batch, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        packed = parameters.packed_weights(layer, self.dispatcher.backend.layout)
        return self.dispatcher.run(packed, batch, out=out)


@torch.library.custom_op("mxfp4_moe::apply", mutates_args=())
def _opaque_apply(
    x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, layer_name: str
) -> torch.Tensor:
    """Hides `apply` from torch.compile on the CPU, as vLLM's own op does on a GPU.

    It finds the weights by name, so no setting shows in a graph or can make a cached one stale.
    """
    layer = get_forward_context().no_compile_layers[layer_name].routed_experts
    return layer.quant_method.apply(layer, x, topk_weights, topk_ids, None, None)


@_opaque_apply.register_fake
def _(x: torch.Tensor, *unused: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _make_loader(layer: RoutedExperts, layout: str) -> ExpertLoader:
    moe = layer.moe_config
    names = {
        "gate": layer.ckpt_gate_proj_name,
        "up": layer.ckpt_up_proj_name,
        "down": layer.ckpt_down_proj_name,
    }
    stored = StoredLayer(
        layer.layer_name, names, moe.hidden_dim_unpadded, moe.intermediate_size, layout
    )
    slots = range(moe.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
    # Redundant experts, for load balancing, start as copies of the first ones.
    experts = {slot: id_ % moe.num_logical_experts for id_, slot in enumerate(slots) if slot >= 0}
    return ExpertLoader(stored, experts, moe.tp_rank, moe.tp_size)


def _load(
    layer: RoutedExperts,
    param: torch.nn.Parameter,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """Stands in for vLLM's weight loader, under its argument names. False: not this rank's."""
    slot = layer.expert_map_manager.map_global_to_local(expert_id)
    if slot < 0:
        return False
    part = Part(slot, _PROJECTION_OF_SHARD[shard_id], vars(param)["is_mxfp4_scale"])
    layer.quant_method.loader.load(part, loaded_weight, param.data)
    return True


@functools.cache
def _announce(dispatcher: Dispatcher, top_k: int, max_tokens: int) -> None:
    logger.info_once("mxfp4_moe: %s", dispatcher.describe(top_k, max_tokens))
