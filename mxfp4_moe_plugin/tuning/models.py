"""The sizes of a model's MoE layers, from its config.json."""

import json
import os
from pathlib import Path
from typing import Any

from mxfp4_moe_plugin.checkpoint.loading import padded_share
from mxfp4_moe_plugin.tuning.workloads import Geometry

# The keys under which model families state each size. The first that is present counts.
_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "hidden": ("routed_expert_hidden_size", "hidden_size"),  # Kimi-K3's experts are narrower
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
}
# vLLM builds these from `DeepseekV2MoE`, whose shared expert the plugin can serve as a routed one.
_FUSING_ARCHITECTURES = (
    "DeepseekForCausalLM",
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "KimiK25ForConditionalGeneration",
    "KimiVLForConditionalGeneration",
    "MiniCPM5MoEForCausalLM",
)
_GIVE_SIZES = "give --experts, --hidden, --intermediate and --top-k instead"


def model_geometries(model: str, *, tp: int = 1, ep: int = 1) -> list[Geometry]:
    """The layers that one rank may run for `model`: a folder, a config file or a hub name."""
    path = _find_config(model)
    whole = _read_config(path)
    config = whole["text_config"] if isinstance(whole.get("text_config"), dict) else whole
    experts, hidden, intermediate, top_k = (_size(config, keys, path) for keys in _KEYS.values())
    name = f"{model} ep{ep}" if ep > 1 else f"{model} tp{tp}"
    share = padded_share(intermediate, tp)
    routed = Geometry(name, experts, hidden, share, top_k, ranks=ep)
    if ep > 1 or config.get("n_shared_experts") != 1 or not _can_fuse(whole):
        return [routed]
    # Whether it is fused also depends on the checkpoint's exclusions and the server's flags.
    return [routed, Geometry(f"{name} fused", experts + 1, hidden, share, top_k + 1, shared=1)]


def _can_fuse(config: dict[str, Any]) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and any(name in _FUSING_ARCHITECTURES for name in names)


def _find_config(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path / "config.json"
    is_no_hub_name = model.startswith(("/", ".", "~")) or model.endswith(".json")
    return path if os.path.exists(path) or is_no_hub_name else _download_config(model)


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # its HTTP client's errors come through, and differ by release
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"{name} is not a folder or a file, and the Hugging Face hub gave no config.json for "
            f"it ({cause}); check the name, the network and HF_TOKEN, or {_GIVE_SIZES}"
        ) from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(1 << 26))  # bounded: it may be a file of weights
    except OSError as error:
        raise ValueError(
            f"cannot read {path} ({error.strerror}); give a model's folder, its config.json or "
            "its hub name"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); give a config.json") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config: it holds no object; {_GIVE_SIZES}")
    return config


def _size(config: dict[str, Any], keys: tuple[str, ...], path: Path) -> int:
    for key in keys:
        value = config.get(key)
        if type(value) is int and value > 0:
            return value
        if value is not None:
            raise ValueError(
                f"{path}: {key} must be a positive integer, not {value!r}; {_GIVE_SIZES}"
            )
    raise ValueError(
        f"{path} has none of {', '.join(keys)}; if it is a mixture of experts, {_GIVE_SIZES}"
    )
