"""Stock vLLM's MoE layer, outside a server."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from mxfp4_moe_plugin.core.settings import STOCK
from mxfp4_moe_plugin.core.weights import Weights
from mxfp4_moe_plugin.tools.harness.implementations import Implementation
from mxfp4_moe_plugin.tools.harness.workloads import Geometry

Forward = Callable[..., torch.Tensor]  # of x, then the top-k weights and ids, or else the logits
Route = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]  # of x and logits

_MAX_TOKENS = 8192  # in a server's batch, by default


def why_not_installed() -> str | None:
    if find_spec("vllm") is None:
        return "vLLM is not installed; install mxfp4-moe-plugin[vllm]"
    return None


def import_engine(peer: Implementation) -> None:
    """Set this process up for `peer`. Slow, but it leaves the GPU alone."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.pop("VLLM_HUMMING_INPUT_QUANT_CONFIG", None)
    if peer.humming_input:
        os.environ["VLLM_HUMMING_INPUT_QUANT_CONFIG"] = peer.humming_input
    if peer.name == STOCK:
        os.environ.setdefault("VLLM_ROCM_USE_AITER", "1")  # as it is deployed
    import_module("vllm.config")
    import_module("vllm.model_executor.layers.fused_moe.layer")


@contextmanager
def stock_layers(
    peer: Implementation, geometry: Geometry, weights: Weights, copies: int, max_tokens: int
) -> Iterator[list[Forward]]:
    """Copies of the layer on `peer`'s kernels. Once per process: vLLM's state is global."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.forward_context import set_forward_context
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    config = VllmConfig()
    config.kernel_config.moe_backend = peer.moe_backend
    config.scheduler_config.max_num_batched_tokens = max(_MAX_TOKENS, max_tokens)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        with set_default_torch_dtype(torch.bfloat16):
            rendezvous = f"file://{folder}/rendezvous"
            init_distributed_environment(1, 0, rendezvous, 0, current_platform.dist_backend)
            initialize_model_parallel(1, 1)
            init_workspace_manager(weights.w13.device)
            config.parallel_config.enable_expert_parallel = geometry.ranks > 1
            layers = [_load(peer, geometry, weights, f"experts_{copy}") for copy in range(copies)]
        with set_forward_context(None, config):
            yield [partial(_forward, layer) for layer in layers]


def _load(peer: Implementation, geometry: Geometry, weights: Weights, name: str) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    with weights.w13.device:
        layer = FusedMoEFactory(
            num_experts=geometry.experts,
            top_k=geometry.top_k,
            hidden_size=geometry.hidden,
            intermediate_size=geometry.intermediate,
            params_dtype=torch.bfloat16,
            quant_config=_quant_config(peer, geometry),
            has_bias=geometry.is_gpt_oss,
            activation="swigluoai" if geometry.is_gpt_oss else "silu",
            tp_size=geometry.ranks,  # with expert parallelism on, this makes it the first rank
            prefix=name,
        ).routed_experts
    for role, tensor in weights.items():
        source = tensor.unflatten(1, (len(role.projections), -1))
        target = getattr(layer, role.parameter).data
        if geometry.is_gpt_oss:  # its gate and up rows alternate
            target = target.unflatten(1, (-1, len(role.projections))).transpose(1, 2)
        else:
            target = target.unflatten(1, (len(role.projections), -1))
        target[tuple(map(slice, source.shape))].copy_(source)  # vLLM pads to suit its kernels
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _quant_config(peer: Implementation, geometry: Geometry) -> Any:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.quantization import mxfp4
    from vllm.model_executor.layers.quantization.quark.quark_moe import QuarkOCP_MX_MoEMethod
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    class AsDeclared(mxfp4.Mxfp4Config):
        """Gives Quark's method to an export, and otherwise DeepSeek-V4's."""

        def get_quant_method(self, layer: Any, prefix: str) -> Any:
            if not peer.is_export:
                return mxfp4.Mxfp4MoEMethod(layer.moe_config, keys.kMxfp8Dynamic)
            inputs = keys.kMxfp4Dynamic if peer.precision == "mxfp4" else None
            no_model = SimpleNamespace(hf_config=None, quantization_config=None)
            with patch.object(get_current_vllm_config(), "model_config", no_model):
                return QuarkOCP_MX_MoEMethod(layer.moe_config, keys.kMxfp4Static, inputs)

    if geometry.is_gpt_oss:
        return mxfp4.GptOssMxfp4Config()
    is_special = peer.name == STOCK and (peer.is_export or peer.precision == "fp8")
    return AsDeclared() if is_special else mxfp4.Mxfp4Config()


def autotune_flashinfer(call: Callable[[], object], tokens: Iterable[int]) -> None:
    """Time its tactics for these batch sizes, as a server does at start-up."""
    from vllm.utils.flashinfer import autotune

    bucket_of = import_module("flashinfer.fused_moe.utils").make_hybrid_bucket_mapper(_MAX_TOKENS)
    with autotune(tune_mode=True, tuning_buckets=tuple(map(bucket_of, tokens))):
        call()
    # It passes over tactics that fail, and its untuned one is up to 2.7 times slower.
    stats = import_module("flashinfer.autotuner").AutoTuner.get().stats
    if stats.failed_tactics and stats.tuned_op_successful_configs != stats.tuned_op_total_configs:
        raise RuntimeError(
            "FlashInfer's autotuner could time no tactic for some sizes; "
            "FLASHINFER_LOGGING_LEVEL=debug logs why"
        )


def kernel_of(forward: Any) -> str:
    """vLLM's name for what runs one of `stock_layers`."""
    return str(forward.args[0].quant_method.mxfp4_backend.value)


def takes_logits(forward: Any) -> bool:
    """Whether one of `stock_layers` does the top-k itself."""
    return bool(forward.args[0].quant_method.is_monolithic)


def _forward(layer: Any, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    hidden, method = x.shape[1], layer.quant_method
    if layer.hidden_size > hidden and not method.skip_forward_padding:  # as vLLM's runner does
        x = torch.nn.functional.pad(x, (0, layer.hidden_size - hidden))
    if method.is_monolithic:
        return method.apply_monolithic(layer, x, *routing)[:, :hidden]
    return method.apply(layer, x, *routing, None, None)[:, :hidden]


def route(top_k: int, x: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    topk_weights, topk_ids, _ = fused_topk(x, logits, top_k, renormalize=True)
    return topk_weights, topk_ids
