"""A tiny DeepSeek-V3 in each format that we serve, and the weights that it should compute with."""

import functools
import re
from dataclasses import dataclass, field

import torch

from mxfp4_moe_plugin.checkpoint.quark import mxfp4_config
from mxfp4_moe_plugin.checkpoint.scheme import Scheme
from mxfp4_moe_plugin.layouts.aiter import shuffle_scale, shuffle_weight
from mxfp4_moe_plugin.tools.harness.tiny_model import TinyModel, save_checkpoint
from tests.checkpoint import exports

FORMATS = ("quark", "shuffled", "compressed-tensors", "fp8", "bf16")
ATTENTION, SHARED, DENSE = (
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:model\.layers\.0\.mlp.*",
)
FACTOR = 2.5
_LOSSY = {"fp8": exports.fp8, "bf16": exports.floats}
# On the CPU, SGLang has DeepSeek's rotary embedding only with YaRN.
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}


@dataclass(frozen=True)
class Checkpoint:
    """Layer 0 is dense. The other layers in `layers` have experts."""

    format: str = "quark"
    exclude: tuple = (ATTENTION,)  # from quantisation, as regular expressions
    experts: int = 16
    hidden: int = 256
    intermediate: int = 64
    layers: tuple = (0, 1)
    seed: int = 0
    device: str = "cpu"
    changes: dict = field(default_factory=dict)  # to config.json

    def write(self, folder, without=(), tensors=None):
        kept = {
            name: tensor for name, tensor in self.tensors.items() if not name.startswith(without)
        }
        save_checkpoint(folder, self.config, kept | (tensors or {}))
        return folder

    def write_config(self, folder):
        save_checkpoint(folder, self.config, {})
        return folder

    def write_decoded(self, folder):
        save_checkpoint(folder, self.config | {"quantization_config": None}, self.decoded)
        return folder

    @property
    def config(self):
        routing = {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
        config = TinyModel(intermediate=self.intermediate).config() | {
            **(routing if self.experts >= 256 else {}),
            "n_routed_experts": self.experts,
            "hidden_size": self.hidden,
            "num_hidden_layers": len(self.layers),
            "routed_scaling_factor": FACTOR,
            "rope_scaling": YARN,
            "quantization_config": self._quantization_config(),
        }
        return {key: value for key, value in (config | self.changes).items() if value is not None}

    @property
    def tensors(self):
        return self._contents[0]

    @property
    def decoded(self):
        return self._contents[1]

    @functools.cached_property
    def _contents(self):
        tensors, decoded = {}, {}
        for name, weight in self._weights():
            stored, value = self._encoder(name)(weight)
            decoded[name] = value.to(weight.dtype)
            for suffix, tensor in stored.items():  # the router's bias has no suffix to replace
                tensors[re.sub("weight$", suffix, name)] = tensor
        return tensors, decoded

    def _quantization_config(self):
        exclude = ["lm_head", "re:.*mlp.gate$", *self.exclude]
        if self.format in ("quark", "shuffled"):
            layout = "aiter" if self.format == "shuffled" else "plain"
            return Scheme(mxfp4_config(exclude), layout).to_config()
        if self.format == "compressed-tensors":
            return exports.compressed_config(ignore=exclude)
        if self.format == "fp8":  # SGLang has no FP8 GEMM for most CPUs, so only the experts are
            others = ["self_attn", "shared_experts", "model.layers.0.mlp"]
            return exports.FP8_BLOCK_CONFIG | {"modules_to_not_convert": others}
        return None

    def _encoder(self, name):
        is_routed = ".experts." in name
        if self.format in _LOSSY:
            return exports.quantised_at_load(_LOSSY[self.format]) if is_routed else exports.floats
        is_excluded = any(re.match(pattern.removeprefix("re:"), name) for pattern in self.exclude)
        if "_proj" not in name or is_excluded:
            return exports.floats
        if self.format == "shuffled" and is_routed:
            return shuffled
        return exports.packed if self.format == "compressed-tensors" else exports.mxfp4

    def _weights(self):
        generator = torch.Generator(self.device).manual_seed(self.seed)

        def noise(*size):
            return torch.randn(size, generator=generator, device=self.device)

        def matrix(*size):
            return (noise(*size) * 0.8 / size[1] ** 0.5).bfloat16()

        for name, tensor in all_but_mlps().items():
            if not name.startswith("model.layers."):
                yield name, tensor
            elif name.startswith("model.layers.0."):
                yield from ((name.replace(".0.", f".{i}."), tensor.clone()) for i in self.layers)
        for layer in self.layers:
            prefix, size = f"model.layers.{layer}.mlp", self.config["intermediate_size"]
            mlps = [prefix]
            if layer:
                yield f"{prefix}.gate.weight", matrix(self.experts, self.hidden)
                yield f"{prefix}.gate.e_score_correction_bias", noise(self.experts) / 20
                mlps = [f"{prefix}.experts.{index}" for index in range(self.experts)]
                mlps, size = [*mlps, f"{prefix}.shared_experts"], self.intermediate
            for mlp in mlps:
                yield f"{mlp}.gate_proj.weight", matrix(size, self.hidden)
                yield f"{mlp}.up_proj.weight", matrix(size, self.hidden)
                yield f"{mlp}.down_proj.weight", matrix(self.hidden, size)


def shuffled(weight):
    stored, value = exports.mxfp4(weight)
    codes, scales = stored.values()
    return {"weight": shuffle_weight(codes), "weight_scale": shuffle_scale(scales)}, value


@functools.cache
def all_but_mlps():
    tensors = TinyModel(layout="plain", intermediate=32).tensors()
    return {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
