"""The checks that need the whole model. They run as SGLang builds it, before any weight loads."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

from mxfp4_moe_plugin.checkpoint.scheme import METHOD
from mxfp4_moe_plugin.sglang import options, scaling
from mxfp4_moe_plugin.sglang.dense import DecodedLinearMethod
from mxfp4_moe_plugin.sglang.method import Mxfp4MoeMethod


@functools.cache
def watch() -> None:
    HookRegistry.register(
        "sglang.srt.model_loader.loader._initialize_model", _build, HookType.AROUND
    )
    HookRegistry.apply_hooks()


def _build(
    build: Callable[..., torch.nn.Module],
    model_config: ModelConfig,
    load_config: LoadConfig,
    *args: Any,
    **kwargs: Any,
) -> torch.nn.Module:
    if model_config.quantization != METHOD:
        return build(model_config, load_config, *args, **kwargs)
    options.refuse_engine(load_config.load_format)
    model = build(model_config, load_config, *args, **kwargs)

    blocks = [
        (block, child)
        for block in model.modules()
        for child in block.children()
        if isinstance(getattr(child, "quant_method", None), Mxfp4MoeMethod)
    ]
    # A draft may be unquantised, and a pipeline's first stages dense.
    if not blocks and not model_config.is_draft_model and get_parallel().pp_group.is_last_rank:
        raise ValueError(
            f"no layer of this model would use --quantization {METHOD}: {type(model).__name__} "
            "has no fused routed experts, or the checkpoint excludes them from quantisation. "
            "Drop the flag."
        )
    for block, experts in blocks:
        scaling.refuse_lost_factor(block, experts)

    if load_config.load_format == LoadFormat.DUMMY:
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, Mxfp4MoeMethod | DecodedLinearMethod):
                method.use_dummy_weights()
    return model
