"""What needs the whole model: as SGLang loads it, around an update, and before a batch."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

from mxfp4_moe_plugin.adapter.completeness import Marks, is_borrowed
from mxfp4_moe_plugin.adapter.metrics import Metrics, Result
from mxfp4_moe_plugin.adapter.reloading import (
    NamedTensors,
    ServedCheckpoint,
    follow_the_first,
    on_any_rank,
)
from mxfp4_moe_plugin.adapter.sglang_defaults import cannot_fuse, cannot_rotate
from mxfp4_moe_plugin.checkpoint import families
from mxfp4_moe_plugin.checkpoint.reading.sizes import text_config
from mxfp4_moe_plugin.checkpoint.scheme import METHOD
from mxfp4_moe_plugin.checkpoint.tensors import refuse_missing
from mxfp4_moe_plugin.core.errors import UsageError, unimplemented
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.sglang import internals, options, scaling, stock
from mxfp4_moe_plugin.sglang.block_check import Block, check_blocks
from mxfp4_moe_plugin.sglang.dense import DecodedLinearMethod
from mxfp4_moe_plugin.sglang.loading import keep_mimos_scales, take_over_gpt_oss
from mxfp4_moe_plugin.sglang.method import Mxfp4MoeMethod, rank_logger
from mxfp4_moe_plugin.sglang.stock_layer import NO_UPDATES, HandedLayer

Outcome = tuple[bool, str]  # of an update: whether it succeeded, and a message


@dataclass
class _Served:
    """What we know of a model of ours."""

    config: ModelConfig
    blocks: list[Block]
    handed: dict[FusedMoE, HandedLayer]
    checkpoint: ServedCheckpoint
    is_verified: bool
    has_weights: bool
    updates: int = 0  # from disk, asked for so far
    is_whole: bool = True  # no update has failed since the last from disk
    metrics: Metrics | None = None

    def count(self, result: Result) -> None:
        if self.metrics:
            self.metrics.reloaded(result)


_served: WeakKeyDictionary[torch.nn.Module, _Served] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    HookRegistry.register(internals.BUILD_MODEL, _build, HookType.AROUND)
    HookRegistry.register(internals.LOAD_WEIGHTS, _load_whole, HookType.AROUND)
    HookRegistry.register(internals.AFTER_LOADING, _check_blocks, HookType.AROUND)
    HookRegistry.register(internals.FORWARD, _refuse_unfinished_update, HookType.BEFORE)
    HookRegistry.register(internals.UPDATE_FROM_DISK, _update_from_disk, HookType.AROUND)
    HookRegistry.register(internals.UPDATE_FROM_RANKS, _update_in_part, HookType.AROUND)
    HookRegistry.register(internals.UPDATE_FROM_IPC, _update_in_part, HookType.AROUND)
    HookRegistry.register(internals.END_UPDATE, _end_update, HookType.AROUND)
    HookRegistry.apply_hooks()


def _build(
    build: Callable[..., torch.nn.Module],
    model_config: ModelConfig,
    load_config: LoadConfig,
    quant_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> torch.nn.Module:
    if model_config.quantization != METHOD:
        return build(model_config, load_config, quant_config, *args, **kwargs)
    for refusal in options.engine_refusals(load_config.load_format):
        raise refusal
    choice = stock.choose(model_config, quant_config.settings)
    model = build(model_config, load_config, quant_config.for_building(choice), *args, **kwargs)
    handed = stock.take_layers(model, quant_config, model_config) if choice.stock_kernel else {}

    blocks: list[Block] = [
        (block, child)
        for block in model.modules()
        for child in block.children()
        if isinstance(getattr(child, "quant_method", None), Mxfp4MoeMethod)
    ]
    # A draft may be unquantised, and a pipeline's first stages dense.
    is_unused = not blocks and not handed
    if is_unused and not model_config.is_draft_model and get_parallel().pp_group.is_last_rank:
        raise UsageError(
            f"no layer of this model would use --quantization {METHOD}: {type(model).__name__} "
            "has no fused routed experts, or the checkpoint excludes them from quantisation. "
            "Drop the flag."
        )
    # Some models, such as GLM-4's, fuse the shared expert without asking.
    layers = [*handed, *(experts for _, experts in blocks)]
    is_fused = any(layer.num_fused_shared_experts for layer in layers)
    if is_fused and not quant_config.can_fuse_shared_expert():
        raise cannot_fuse()
    # The choice went by the config, and some of SGLang's methods drop this clamp.
    stored = model_config.hf_config.to_dict()
    is_clamped = any(options.is_swiglu_step(layer.moe_runner_config) for layer in layers)
    if is_clamped and not families.step_limit(text_config(stored)):
        raise unimplemented(families.OTHERS_STEP)
    for block, experts in blocks:
        scaling.refuse_lost_factor(block, experts)
        internals.finalize_at_once(block)
    if any(experts.with_bias for _, experts in blocks):
        take_over_gpt_oss(model, [experts for _, experts in blocks])
    if any(class_.__name__ == internals.MIMO_MODEL for class_ in type(model).__mro__):
        keep_mimos_scales(model)

    is_dummy = load_config.load_format == LoadFormat.DUMMY
    checkpoint = ServedCheckpoint(stored)
    is_verified = Settings.from_env().verify != "off"
    _served[model] = _Served(
        model_config, blocks, handed, checkpoint, is_verified, has_weights=is_dummy
    )
    if is_dummy:
        for layer in handed.values():
            layer.use_dummy_weights()
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, Mxfp4MoeMethod | DecodedLinearMethod):
                method.use_dummy_weights()
    return model


def _load_whole(
    load: Callable[..., None], model: torch.nn.Module, weights: NamedTensors, *args: Any, **kw: Any
) -> None:
    """Stock SGLang serves a parameter that the checkpoint lacks."""
    served = _served.get(model)
    if served is None or served.has_weights:
        load(model, weights, *args, **kw)
        return
    marks = Marks(model, functools.partial(_is_optional, served))
    load(model, served.checkpoint.record(_without_rotations(weights)), *args, **kw)
    served.has_weights, missing = True, marks.remove()
    if served.is_verified:
        refuse_missing(missing)


def _without_rotations(weights: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Quark's config does not tell whether it has folded them into the weights."""
    for name, tensor in weights:
        if name.endswith(".input_rotation"):
            raise cannot_rotate(name)
        yield name, tensor


def _is_optional(served: _Served, name: str, module: torch.nn.Module) -> bool:
    config = served.config
    configs = config.hf_config, config.hf_text_config
    return (
        # These name what they lack themselves.
        isinstance(getattr(module, "quant_method", None), Mxfp4MoeMethod | DecodedLinearMethod)
        or module in served.handed
        or internals.is_optional(getattr(module, name.rpartition(".")[2]))
        or internals.is_unused_encoder(config, name)
        or is_borrowed(name, is_draft=config.is_draft_model, configs=configs)
    )


def _check_blocks(prepare: Callable[[Any], None], runner: Any) -> None:
    prepare(runner)
    if (served := _served.get(runner.model)) is None:
        return
    rank_logger().info("mxfp4_moe router: SGLang's")
    if served.is_verified or not internals.SGLANG.is_tested():
        with runner.model_context():
            check_blocks(served.blocks, served.config.dtype)
    parallel = get_parallel()
    if (
        parallel.tp_rank == 0
        and parallel.pp_group.is_last_rank
        and not served.config.is_draft_model
    ):
        served.metrics = Metrics()
        methods = [*served.handed.values(), *(experts.quant_method for _, experts in served.blocks)]
        served.metrics.started(list({method.record for method in methods}))


def _refuse_unfinished_update(runner: Any, *args: Any, **kwargs: Any) -> None:
    """Not in the layer itself: a captured graph would skip that, and read unpacked bytes."""
    if (served := _served.get(runner.model)) is None:
        return
    if not served.is_whole:
        raise RuntimeError("a weight update failed halfway, so the weights are not whole")
    for _, layer in served.blocks:
        if layer.quant_method.is_loading:
            raise RuntimeError(
                f"{layer.layer_name} is in the middle of a weight update; pause generation "
                "until the update has ended"
            )


def _update_from_disk(
    update: Callable[..., Outcome],
    updater: Any,
    model_path: str,
    load_format: str | None,
    weight_name_filter: Callable[[str], bool] | None = None,
    **options: Any,
) -> Outcome:
    """SGLang's own remedy is to load the old folder again, which may be the same or be gone."""
    served = _served.get(updater.get_model())
    if served and served.handed:
        served.count("refused")
        return False, NO_UPDATES
    if served is None or weight_name_filter is not None:
        return update(updater, model_path, load_format, weight_name_filter, **options)
    parallel, ranks = get_parallel(), get_parallel().tp_group.cpu_group
    fault = on_any_rank(served.checkpoint.why_not_reload(model_path, load_format or "auto"), ranks)
    served.updates += 1
    store = cast(
        Any, torch.distributed.group.WORLD
    ).get_group_store()  # pipeline stages update in turn
    if refusal := follow_the_first(fault, store, (served.config.is_draft_model, served.updates)):
        served.is_whole &= refusal.loss is None
        served.count("failed" if refusal.loss else "refused")
        return False, str(refusal)

    succeeded, message = update(updater, model_path, load_format, None, **options)
    failure = on_any_rank(None if succeeded else message, ranks)
    # A rank that fails goes back to the old weights, and the others keep the new.
    is_mixed = (
        on_any_rank(message if succeeded else None, ranks) or parallel.pp_group.world_size > 1
    )
    served.is_whole = not failure or (served.is_whole and not is_mixed)
    served.count("failed" if failure else "ok")
    return not failure, failure or message


def _update_in_part(update: Callable[..., Outcome], updater: Any, *args: Any, **kw: Any) -> Outcome:
    """After these fail, SGLang only asks the caller to discard the server."""
    succeeded, message = update(updater, *args, **kw)
    if not succeeded and (served := _served.get(updater.get_model())):
        served.is_whole &= bool(served.handed)  # which refuses before it writes
        served.count("refused" if served.handed else "failed")
    return succeeded, message


def _end_update(end: Callable[..., str | None], updater: Any, **options: Any) -> str | None:
    fault = end(updater, **options)
    if (served := _served.get(updater.get_model())) and served.is_whole and not served.handed:
        served.is_whole = fault is None
        served.count("failed" if fault else "ok")
    return fault
