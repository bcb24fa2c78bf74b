"""Refuses a model in which no layer runs on our kernels, where the flag would mislead."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import MoERunner

from mxfp4_moe_plugin.vllm.method import Mxfp4MoeMethod


def unused_error(reason: str) -> ValueError:
    return ValueError(
        f"no layer of this model would use --quantization mxfp4_moe: {reason}. Drop the flag, "
        "or serve a checkpoint with MXFP4 routed experts."
    )


def watch_for_use(first_layer: torch.nn.Module) -> None:
    """Refuse now if the model is dense, and otherwise check once all its layers exist."""
    config = get_current_vllm_config()
    if config.model_config is None:  # a lone layer
        return
    if not config.model_config.is_moe:
        raise unused_error("it has no routed experts")
    # A pipeline stage sees only its own layers, which may all be dense.
    if config.parallel_config.pipeline_parallel_size == 1:
        # A config hears of no finished model, but vLLM calls this method of any module.
        layers = config.compilation_config.static_forward_context
        first_layer.process_weights_after_loading = functools.partial(_check_use, layers)  # type: ignore[assignment]


def _check_use(layers: Mapping[str, Any]) -> None:
    runners = (layer for layer in layers.values() if isinstance(layer, MoERunner))
    if not any(isinstance(r.routed_experts.quant_method, Mxfp4MoeMethod) for r in runners):
        raise unused_error("its routed experts are excluded from quantisation or are not MXFP4")
