"""The SGLang releases that the adapter was tested on, and all that it uses beyond their imports.

Only this file may touch a private name or tell versions apart. Registration reads it, so it
imports SGLang only inside functions.
"""

import re
from typing import Any

from mxfp4_moe_plugin.checkpoint.scheme import METHOD
from mxfp4_moe_plugin.core.versions import Engine

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_LOADER = "sglang.srt.model_loader.loader"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_QUANTIZATION = "sglang.srt.layers.quantization"
_MOE = "sglang.srt.layers.moe"

# What we hook.
VERIFY_QUANTIZATION = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"
FIND_MODEL = "sglang.srt.model_loader.utils.get_model_architecture"
FAMILY_DEFAULTS = "sglang.srt.arg_groups.overrides.collect_model_override_declarations"
BUILD_MODEL = f"{_LOADER}._initialize_model"
LOAD_WEIGHTS = f"{_LOADER}.DefaultModelLoader.load_weights_only"
AFTER_LOADING = f"{_RUNNER}._prepare_loaded_model"
FORWARD = f"{_RUNNER}.forward"
UPDATE_FROM_DISK = f"{_UPDATER}.update_weights_from_disk"
UPDATE_FROM_RANKS = f"{_UPDATER}.load_weights_from_distributed"
UPDATE_FROM_IPC = f"{_UPDATER}.update_weights_from_ipc"
END_UPDATE = f"{_UPDATER}.end_weight_update"

# What VERIFY_QUANTIZATION says of a method that is not on its own lists.
_NOT_ON_ROCM = "quantization is currently not supported in ROCm."
_NOT_OPTIMIZED = "quantization is not fully optimized"
NOT_ON_ROCMS_LIST, NOT_OPTIMIZED = f"{METHOD} {_NOT_ON_ROCM}", f"{METHOD} {_NOT_OPTIMIZED}"

# FIND_MODEL has a list of the methods that get this model with fused experts.
MIXTRAL = "MixtralForCausalLM"
# FAMILY_DEFAULTS gives these an MXFP4 runner only if their method is called fp8.
BESIDE_FP8 = ("BailingMoeV3", "MiMoV2")
MIMO_MODEL = "MiMoV2ForCausalLM"

NO_TARGET = "Unable to find matching target"  # of a module that compressed-tensors leaves alone

# Blocks that are `factor * routed(x) + shared(x)`. Off CUDA they apply the factor themselves;
# others leave it to SGLang's Triton runner, on every platform.
DEEPSEEK_BLOCK = "DeepseekV2MoE"
SCALE_THEIR_OUTPUT = {DEEPSEEK_BLOCK, "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock"}
_ENCODER = re.compile("vision|visual|audio|mm_projector|modal_projector")

_HOOKED = (BUILD_MODEL, LOAD_WEIGHTS, AFTER_LOADING, FORWARD, UPDATE_FROM_RANKS, UPDATE_FROM_IPC)
_NAMES = {
    **dict.fromkeys([*_HOOKED, END_UPDATE, FIND_MODEL, FAMILY_DEFAULTS], ""),
    _RUNNER: "model_context",
    VERIFY_QUANTIZATION.rpartition(".")[
        0
    ]: "_parse_quant_hf_config is_fp4_experts language_only model_path revision",
    UPDATE_FROM_DISK: "_weights_invalid_error weight_name_filter",
    _UPDATER.rpartition(".")[0]: "_derived_weight_cache_error _direct_weight_update_error",
    "sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE": (
        "_map_global_expert_id_to_local_expert_id _weight_loader_expert_ids "
        "hidden_size_unpadded layer_name moe_ep_size moe_runner_config moe_tp_rank quant_config "
        "dispatcher moe_ep_rank params_dtype "
        "moe_tp_size num_fused_shared_experts num_global_routed_experts num_local_experts "
        "reduce_results use_presharded_weights uses_expert_location weight_loader_fused with_bias"
    ),
    "sglang.srt.layers.moe.fused_moe_triton.layer": "fuse_routed_scaling_factor_in_topk",
    "sglang.srt.layers.moe.topk:TopKConfig": "apply_routed_scaling_factor_on_output renormalize",
    "sglang.srt.layers.moe.utils": "_moe_runner_backend_explicitly_set",
    f"{_MOE}.utils:get_deepep_output_dtype": "dispatcher_output_dtype _dispatcher_output_dtype",
    f"{_MOE}.ep_moe.layer:DeepEPMoE": "deprecate_flag",
    f"{_MOE}.token_dispatcher.deepep": "_low_latency_dispatcher num_max_dispatch_tokens_per_rank",
    "sglang.srt.batch_overlap.two_batch_overlap:MaybeTboDeepEPDispatcher": "_inners dispatch_a",
    "sglang.srt.layers.deep_gemm_wrapper.entrypoint": "deep_gemm get_num_sms",
    f"{_QUANTIZATION}.base_config:QuantizationConfig": (
        "can_fuse_shared_expert from_config get_config_filenames get_min_capability get_name "
        "get_quant_method get_scaled_act_names get_supported_act_dtypes is_linear_unquantized "
        "override_quantization_method"
    ),
    f"{_QUANTIZATION}.base_config:FusedMoEMethodBase": (
        "apply create_moe_runner create_weights process_weights_after_loading "
        "restore_weights_before_loading"
    ),
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors:CompressedTensorsConfig": (
        "_get_moe_scheme_dict get_scheme_dict quant_format"
    ),
    f"{_QUANTIZATION}.fp8:Fp8Config": (
        "ignored_layers is_checkpoint_fp8_serialized is_fp4_experts weight_block_size"
    ),
    f"{_QUANTIZATION}.kv_cache": "_skip_weight_check",
    f"{_QUANTIZATION}.modelopt_quant:ModelOptFp8Config": "is_layer_excluded",
    f"{_QUANTIZATION}.quark.quark:QuarkConfig": (
        "_find_matched_config exclude_layers quant_config quantized_layers "
        "shared_expert_online_mxfp4_supported"
    ),
    f"{_QUANTIZATION}.quark.weights": "_load_gptoss_quark_expert_weights",
    f"sglang.srt.models.deepseek_v2:{DEEPSEEK_BLOCK}": (
        "_enable_a2a_moe _shared_expert_tp1 is_hash reduce_results routed_scaling_factor "
        "shared_experts topk"
    ),
}
SGLANG = Engine(
    "SGLang",
    ("1.0",),
    {path: names.split() for path, names in _NAMES.items()}
    | {VERIFY_QUANTIZATION: [_NOT_ON_ROCM, _NOT_OPTIMIZED]}
    | {f"{_QUANTIZATION}.compressed_tensors.utils": [NO_TARGET]},
)


def local_experts_of(layer: Any, expert_id: int) -> list[int]:
    """Empty if the expert is another rank's; several if the load balancer has copied it."""
    codes = layer.w13_weight if hasattr(layer, "w13_weight") else layer.w13_weight_packed
    return list(layer._weight_loader_expert_ids(codes, expert_id))


def local_expert_of_physical(layer: Any, physical_id: int) -> int:
    return int(layer._map_global_expert_id_to_local_expert_id(physical_id))


def refuse_direct_updates(layer: Any, reason: str) -> None:
    layer._direct_weight_update_error = reason


def refuse_updates(layer: Any, reason: str) -> None:
    """Of every kind, and before any weight is written."""
    layer._derived_weight_cache_error = reason


def is_optional(parameter: Any) -> bool:
    return bool(getattr(parameter, "_skip_weight_check", False))


def is_unused_encoder(model_config: Any, parameter: str) -> bool:
    """Under --language-only, some models build their vision tower and leave it empty."""
    is_language_only = getattr(model_config.hf_config, "language_only", False)
    return bool(is_language_only and _ENCODER.search(parameter))


def finalize_at_once(block: Any) -> None:
    """Kimi-K3 would expect FlashInfer's output."""
    if hasattr(block, "_defer_moe_finalize"):
        block._defer_moe_finalize = False


def has_whole_shared_expert(block: Any) -> bool:
    """Whether each rank has all of it, and so only one adds it."""
    return bool(block._shared_expert_tp1)


def has_all_to_all_path(block: Any) -> bool:
    """Whether it adds its whole shared expert to what the combine returns."""
    return bool(block._enable_a2a_moe)


def call_the_method(layer: Any) -> None:
    """Unless its format is on a list, an all-to-all's layer runs kernels of its own."""
    layer.deprecate_flag = True


def dispatch_dtypes(low_latency: str) -> dict[str, str]:
    """For a dispatcher's `set_quant_config`. Normal mode gets bf16."""
    return {"dispatcher_output_dtype": low_latency, "normal_dispatcher_output_dtype": "bf16"}


def max_low_latency_tokens(layer: Any) -> int:
    """That one rank can send. Each backend has its own variable for it."""
    return int(layer.dispatcher._inners[0]._low_latency_dispatcher.num_max_dispatch_tokens_per_rank)


def deep_gemm_sms() -> int:
    from sglang.srt.layers.deep_gemm_wrapper import entrypoint

    return int(entrypoint.deep_gemm.get_num_sms())


def is_runner_backend_explicit(moe_options: Any) -> bool:
    return bool(moe_options._moe_runner_backend_explicitly_set)


def declared_format(model_config: Any) -> Any:
    """From config.json or a file beside it, or None."""
    return model_config._parse_quant_hf_config()


def quark_rule(config: Any, prefix: str, layer: Any) -> Any:
    return config._find_matched_config(prefix, layer)


def load_quark_gpt_oss_experts(model: Any, weights: Any, names: re.Pattern[str]) -> None:
    """Writes each tensor as it comes.

    `names` must end in `$`. Its groups are the layer, the expert, the module and the suffix.
    """
    from sglang.srt.layers.quantization.quark.weights import _load_gptoss_quark_expert_weights

    _load_gptoss_quark_expert_weights(model, weights, names)


def compressed_expert_rule(config: Any, layer: Any, prefix: str) -> Any:
    return config._get_moe_scheme_dict(layer, prefix)
