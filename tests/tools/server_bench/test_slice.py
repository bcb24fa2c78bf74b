import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from mxfp4_moe_plugin.checkpoint.formats import Format
from mxfp4_moe_plugin.core.errors import ServerError
from mxfp4_moe_plugin.core.hardware import Gpu
from mxfp4_moe_plugin.tools.demo.target import CPU_TRIAL
from mxfp4_moe_plugin.tools.harness.tiny_model import TinyModel
from mxfp4_moe_plugin.tools.server_bench import built_in, slice_plugin, speed
from mxfp4_moe_plugin.tools.server_bench.specs import GPT_OSS, SLICE, choose_specs
from mxfp4_moe_plugin.tools.server_bench.speed import in_turns
from mxfp4_moe_plugin.tools.server_bench.sweep import PRESETS
from tests.checkpoint import releases
from tests.sglang.checkpoints import YARN
from tests.sglang.worker import environment as sglang_environment
from tests.sglang.worker import forked_servers, in_sglang
from tests.tools.server_bench.running import bench
from tests.vllm.worker import on_fresh_cpu

H200, H100, L40S, SMALL = (Gpu("a GPU", "sm_90", memory=gib * 2**30) for gib in (139, 79, 44, 24))


def config_of(spec):
    return json.loads(Path(spec.model, "config.json").read_text())


@pytest.mark.parametrize(
    ("model", "preset", "gpu", "sizes"),
    [
        (SLICE, "quick", H100, [2]),
        (SLICE, "quick", L40S, [1, 1]),
        (SLICE, "inferencex", H100, [1, 1]),
        (GPT_OSS, "quick", H100, [1, 1]),
        (GPT_OSS, "quick", H200, [1, 1]),
        ("org/model", "quick", H100, [1, 1]),
    ],
)
def test_servers_share_the_gpu_only_if_both_are_known_to_fit(model, preset, gpu, sizes):
    with in_turns(choose_specs(model), PRESETS[preset], gpu) as turns:
        assert [len(turn) for turn in turns] == sizes


@pytest.mark.parametrize(("gpu", "message"), [(None, "needs a GPU;"), (SMALL, "a GPU of 34 GiB")])
def test_a_gpu_without_room_is_refused(gpu, message):
    with (
        pytest.raises(ValueError, match=message),
        in_turns(choose_specs(SLICE), PRESETS["quick"], gpu),
    ):
        pass


def test_both_sides_get_the_same_slice_in_the_default_mode_with_room_for_the_sweep(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "mxfp4_moe")
    specs = choose_specs(SLICE, flags="--max-num-seqs=7")
    with in_turns(specs, PRESETS["inferencex"], H100) as ((baseline,), (candidate,)):
        config = config_of(candidate)
        assert config == config_of(baseline)
    assert not Path(candidate.model).exists()
    assert candidate.flags == (*baseline.flags, "--quantization=mxfp4_moe")
    assert candidate.environment["VLLM_PLUGINS"] == "mxfp4_moe,mxfp4_moe_slice"
    assert config["quantization_config"]["quant_method"] == "quark"  # which stock vLLM serves
    assert not config["quantization_config"].get("layer_quant_config")  # W4A4 throughout, as AMD's
    flags = dict(flag.partition("=")[::2] for flag in candidate.flags)  # the last wins
    assert not flags.keys() & {"--compilation-config", "--enforce-eager"}
    assert flags["--max-num-seqs"] == "7"
    assert config["max_position_embeddings"] >= int(flags["--max-model-len"]) >= 8192 + 1024
    latent = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    token_bytes = 2 * latent * config["num_hidden_layers"]
    assert int(flags["--kv-cache-memory-bytes"]) > 64 * (8192 + 1024) * token_bytes


def test_the_built_in_gpt_oss_is_the_release_on_both_sides(engine):
    with in_turns(choose_specs(GPT_OSS, engine="sglang"), PRESETS["quick"], H200) as turns:
        (baseline,), (candidate,) = turns
        config = config_of(candidate)
        assert config == config_of(baseline)
    assert candidate.flags == (*baseline.flags, "--quantization=mxfp4_moe")
    differing = {key for key in config if config[key] != releases.GPT_OSS.get(key)}
    assert differing == {"dtype", "quantization_config"}
    assert Format.of(config).experts == Format.of(releases.GPT_OSS).experts


def test_stock_sglang_gets_the_experts_as_it_takes_them_on_hopper(engine):
    specs = choose_specs(SLICE, engine="sglang")
    with in_turns(specs, PRESETS["quick"], H100) as ((baseline, candidate),):
        stock, ours = (config_of(spec)["quantization_config"] for spec in (baseline, candidate))
    assert (stock["routed_experts_quant_method"], ours["quant_method"]) == ("mxfp4", "quark")
    assert set(baseline.flags) - set(candidate.flags) == {"--moe-runner-backend=humming"}


@pytest.mark.slow
def test_the_real_router_spreads_the_tokens_evenly():
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    sizes = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    sizes |= {"vocab_size": 1024, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    model = DeepseekV3ForCausalLM(DeepseekV3Config(**TinyModel().architecture() | sizes))
    chosen = []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, args: chosen.append(args[1])
    )
    tokens = torch.arange(128)[None]
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.uniform_(-1e-3, 1e-3, generator=torch.Generator().manual_seed(0))  # the dummies
        model(tokens)
        slice_plugin.initialise(model)
        assert model(tokens).logits.argmax(-1).equal(tokens + 1)
    dummy, ours = (len(ids.unique()) for ids in chosen)
    assert dummy < 16 and ours > 240  # a uniform choice would hit 252


def test_a_slice_that_does_not_count_is_refused():
    server = mock.Mock(endpoint=mock.Mock(error=ServerError))
    server.endpoint.request.return_value = {"choices": [{"text": " 0 0 0 0"}]}
    with pytest.raises(ServerError, match="must count on from 100"):
        built_in.check_counting(server)


ON_THE_CPU = {
    "vllm": ("--enforce-eager --gpu-memory-utilization=0.05", CPU_TRIAL.environment),
    "sglang": (
        "--device=cpu --attention-backend=torch_native --grammar-backend=none "
        "--disable-overlap-schedule --skip-server-warmup --sleep-on-idle",
        sglang_environment(),
    ),
}


@pytest.mark.parametrize("model", [SLICE, GPT_OSS])
@on_fresh_cpu
def test_a_real_vllm_serves_a_shrunken_model(model):
    serve_shrunken("vllm", model)


@in_sglang
def test_a_real_sglang_serves_a_shrunken_model():
    with forked_servers():
        serve_shrunken("sglang", SLICE)


def serve_shrunken(name, model):
    """Stock has no MoE kernel for a CPU, so only the plugin's side runs."""
    config = {"moe_intermediate_size": 64, "rope_scaling": YARN}
    if model == GPT_OSS:
        config = built_in.MODELS[model].config | {"num_hidden_layers": 2, "num_local_experts": 8}
        config |= {"hidden_size": 256, "intermediate_size": 64}
    shrunken = built_in.Model(config | {"vocab_size": 16160}, 2**30, 4096)
    flags, environment = ON_THE_CPU[name]
    with (
        mock.patch.dict(built_in.MODELS, {model: shrunken}),
        mock.patch.object(speed, "find_gpu", lambda: replace(H100, architecture="cpu")),
        mock.patch("mxfp4_moe_plugin.tools.server_bench.specs.find_spec", bool),
    ):
        outcome = bench(
            *("serve", *[model] * (model != SLICE), "--engine", name, "--no-baseline"),
            *("--flags", flags, "--json"),
            *(f"--env={variable}={value}" for variable, value in environment.items()),
            *("--concurrency=2", "--output-len=4", "--prefill-len=8", "--repeats=1"),
        )
    assert outcome.status == 0, outcome.err
    assert outcome.document["servers"]["candidate"]["uses_plugin"]
    (decoding,) = outcome.document["results"][0]["candidate"]["runs"]
    (prefill,) = outcome.document["prefill"]["candidate"]["runs"]
    assert (decoding["total_output_tokens"], prefill["total_input_tokens"]) == (16, 32 * 8)
