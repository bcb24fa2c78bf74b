"""The class registered under our name. It imports the adapter only once we are chosen."""

from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxfp4_moe_plugin.checkpoint.scheme import METHOD, Scheme
from mxfp4_moe_plugin.vllm.version import check_vllm_version


class Mxfp4MoeSelector(QuantizationConfig):
    """Claims a checkpoint and picks the config class for its scheme. It has no instances."""

    def __new__(cls) -> "Mxfp4MoeSelector":
        # vLLM calls the class itself when a checkpoint has no quantization_config.
        check_vllm_version()
        raise ValueError(
            f"--quantization {METHOD} needs a checkpoint with MXFP4 experts, and this one is not "
            "quantised. Drop the flag, or serve a Quark export such as amd/DeepSeek-R1-MXFP4."
        )

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        # vLLM asks this about every quantised model, so it accepts whatever later releases add.
        if user_quant != METHOD:
            return None
        check_vllm_version()
        return METHOD

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> QuantizationConfig:
        check_vllm_version()
        scheme = Scheme.parse(config)
        if scheme.base != "quark":
            raise ValueError(
                f"--quantization {METHOD} serves Quark MXFP4 checkpoints, and this one's "
                f"quant_method is {scheme.base!r}. Drop the flag to use vLLM's own kernels."
            )
        from mxfp4_moe_plugin.vllm.quark import Mxfp4MoeQuarkConfig

        return Mxfp4MoeQuarkConfig.from_scheme(scheme)
