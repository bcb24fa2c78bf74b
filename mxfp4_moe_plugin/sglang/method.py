"""The quantization method of a layer's routed experts."""

import logging
from typing import Any

import torch
from sglang.srt.layers.moe import MoeRunnerConfig, get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import (
    CombineInput,
    DispatchOutput,
    StandardCombineInput,
)
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_parallel, get_schedule

from mxfp4_moe_plugin.adapter.all_to_all import low_latency_limits
from mxfp4_moe_plugin.adapter.parameters import ExpertParameters
from mxfp4_moe_plugin.adapter.report import LossReport, Record, announce
from mxfp4_moe_plugin.adapter.verdict import judge
from mxfp4_moe_plugin.checkpoint.encoding import MXFP4, Encoding
from mxfp4_moe_plugin.checkpoint.loading import padded_shard_size
from mxfp4_moe_plugin.core.batch import Batch, BatchLimits
from mxfp4_moe_plugin.core.mxfp4 import SCALE_BIAS
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.dispatch.dispatcher import Dispatcher
from mxfp4_moe_plugin.sglang import internals, options, scaling
from mxfp4_moe_plugin.sglang.all_to_all import Exchange
from mxfp4_moe_plugin.sglang.loading import LayerLoader, stored_layer

logger = logging.getLogger(__name__)
_OTHER_RANKS = logging.Logger(__name__, logging.ERROR)  # they would all say the same

_DUMMY_SCALE = SCALE_BIAS - 7


def rank_logger() -> logging.Logger:
    return logger if get_parallel().tp_rank == 0 else _OTHER_RANKS


class Mxfp4MoeMethod(FusedMoEMethodBase):
    """Loads, checks, packs and runs one layer. SGLang routes, scales and sums across ranks.

    Without a runner, SGLang hands it local expert ids, with -1 for other ranks' and for padding.
    A fused shared expert is simply the last expert, which the router gives to every token.
    """

    dispatcher: Dispatcher
    exchange: Exchange | None  # None without an all-to-all
    loader: LayerLoader
    record: Record  # after the first load

    def __init__(
        self, encoding: Encoding, stored_layout: str, settings: Settings, losses: LossReport
    ) -> None:
        self._encoding, self._stored_layout, self.settings = encoding, stored_layout, settings
        self._losses = losses
        self.fuse_routed_scaling_factor_in_topk = scaling.asks_the_router()

    def create_weights(
        self,
        layer: FusedMoE,
        num_experts: int,
        hidden_size: int,
        moe_intermediate_size: int,
        weight_loader: Any,
        **unused: Any,
    ) -> None:
        sizes = hidden_size, moe_intermediate_size
        stored = stored_layer(layer, *sizes, self._stored_layout, self._encoding)
        width = padded_shard_size(stored.intermediate, layer.moe_tp_size)
        shape = Shape(num_experts, hidden_size, width, stored.has_bias)
        demand = options.demand_of(layer, shape, self._encoding, weight_loader)
        self.dispatcher = judge(demand, self.settings)
        self.exchange = None if get_moe_a2a_backend().is_none() else Exchange(self.dispatcher)

        self._parameters = ExpertParameters(layer, self.dispatcher)
        self.loader = LayerLoader(layer, stored, self._parameters)
        if self._encoding.kind != MXFP4:
            self._losses.expect(layer.layer_name)
        internals.refuse_direct_updates(
            layer,
            "mxfp4_moe keeps its experts packed, and load_format='direct' would write past its "
            "loader; send the checkpoint's tensors without a load_format",
        )

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        """There is none: `apply` calls the kernels."""

    def use_dummy_weights(self) -> None:
        """Random codes, so that timings and the start-up check mean something."""
        self._parameters.open().random_((_DUMMY_SCALE, _DUMMY_SCALE + 1))
        self.loader.needs_all = False
        self._losses = LossReport()  # which expects no layer

    def restore_weights_before_loading(self, layer: FusedMoE) -> None:
        """Not every kind of update calls this, so it is the first tensor that unpacks a layer."""
        self.loader.abandon()

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        if not self.is_loading:  # the update had nothing for this layer
            return
        error = self.loader.finish()
        if (device := self.dispatcher.layer.device).type == "cuda":
            torch.cuda.synchronize(device)  # the loading threads had another stream
        limits, batched = self._limits(layer), None
        self._parameters.pack(limits)
        if self.exchange:
            self.exchange.attach(layer)
            if batched := self.exchange.batched_calls(layer):
                self.dispatcher.batched.start(self._parameters.packed)
        is_fused = layer.num_fused_shared_experts
        note = "shared expert fused" if is_fused else "any shared expert separate"
        log, why = rank_logger(), layer.quant_config.choice.why
        self.record = announce(log, self.dispatcher, limits, note, why, batched)
        self._losses.record(log, layer.layer_name, error)

    def _limits(self, layer: FusedMoE) -> BatchLimits:
        schedule, slots = get_schedule(), layer.top_k or 1
        if not self.exchange or self.exchange.has_normal_mode:
            tokens = max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens)
            return BatchLimits(slots, tokens)
        tokens = internals.max_low_latency_tokens(layer) * layer.moe_ep_size
        return low_latency_limits(self.dispatcher, slots, tokens)

    @property
    def is_loading(self) -> bool:
        return not self._parameters.is_packed

    @torch.compiler.disable
    def apply(self, layer: FusedMoE, dispatch_output: DispatchOutput) -> CombineInput:
        if self.exchange:
            return self.exchange.run(self._parameters.packed, dispatch_output)
        routing = dispatch_output.topk_output
        batch = Batch(dispatch_output.hidden_states, routing.topk_weights, routing.topk_ids)
        return StandardCombineInput(self.dispatcher.run(self._parameters.packed, batch))
