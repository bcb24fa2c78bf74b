"""vLLM's Quark config, with our method for MXFP4 routed experts."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.quark.schemes import QuarkOCP_MX, QuarkScheme
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kMxfp4Static

from mxfp4_moe_plugin.checkpoint.quark import declares_mxfp4
from mxfp4_moe_plugin.checkpoint.scheme import Scheme
from mxfp4_moe_plugin.settings import Settings
from mxfp4_moe_plugin.vllm.dense import CheckedMxfp4Scheme
from mxfp4_moe_plugin.vllm.method import Mxfp4MoeMethod
from mxfp4_moe_plugin.vllm.runner import claim_next_runner
from mxfp4_moe_plugin.vllm.usage import UsageCheck, unused_error


class Mxfp4MoeQuarkConfig(QuarkConfig):
    """A subclass and not a wrapper, because vLLM tests its type and sets its attributes.

    vLLM pickles it for the workers, which is how the settings reach them.
    """

    layout: str
    settings: Settings
    _usage: UsageCheck

    @classmethod
    def from_scheme(cls, scheme: Scheme) -> "Mxfp4MoeQuarkConfig":
        if not declares_mxfp4(scheme.config):
            raise unused_error("the checkpoint declares no MXFP4 weights")
        config: Mxfp4MoeQuarkConfig = cls.from_config(scheme.config)
        config.layout = scheme.layout
        # A draft model's config is made in the worker, which may lack the variables. Its target
        # has justified the flag already.
        target = getattr(get_current_vllm_config_or_none(), "quant_config", None)
        config.settings = target.settings if isinstance(target, cls) else Settings.from_env()
        config._usage = UsageCheck(is_settled=isinstance(target, cls))
        return config

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        self._usage.see_layer()
        if isinstance(layer, RoutedExperts):
            self._usage.see_experts(prefix, self._has_mxfp4_experts)
            if self._has_mxfp4_experts(prefix):
                self._refuse_extra_tensors(prefix)
                claim_next_runner()
                return Mxfp4MoeMethod(layer.moe_config, self.layout, self.settings)
        return super().get_quant_method(layer, prefix)

    def init_scheme(
        self,
        scheme_cls: type[QuarkScheme],
        weight_quant_key: QuantKey | None,
        activation_quant_key: QuantKey | None,
        **options: Any,
    ) -> QuarkScheme:
        if scheme_cls is QuarkOCP_MX and weight_quant_key == kMxfp4Static:
            return CheckedMxfp4Scheme(weight_quant_key, activation_quant_key)
        return super().init_scheme(scheme_cls, weight_quant_key, activation_quant_key, **options)

    def _has_mxfp4_experts(self, prefix: str) -> bool:
        weight_key, _, _ = self.get_quant_method_target(prefix, RoutedExperts)
        return weight_key == kMxfp4Static

    def _refuse_extra_tensors(self, prefix: str) -> None:
        _, activation_key, _ = self.get_quant_method_target(prefix, RoutedExperts)
        if activation_key is not None and activation_key.scale.static:
            feature = "static activation scales"
        elif any(name.startswith(prefix) for name in self.input_rotation_sizes):
            feature = "input rotations"
        else:
            return
        raise ValueError(
            f"{prefix}: mxfp4_moe does not implement experts with {feature}; "
            "drop --quantization mxfp4_moe"
        )
