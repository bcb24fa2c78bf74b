"""`python -m sglang.launch_server --quantization mxfp4_moe`, against transformers."""

import base64
import json
import pickle
import re
import secrets
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from prometheus_client import values
from safetensors.torch import load_file, save_file

from mxfp4_moe_plugin.tools.demo.agreement import GENERATED_TOKENS, Completion, compare, prompts
from mxfp4_moe_plugin.tools.harness.endpoint import ServerError
from mxfp4_moe_plugin.tools.harness.launch import ONE_HOST, launch
from tests.checkpoint.gpt_oss import TinyGptOss
from tests.metrics import assert_metrics
from tests.sglang import sinks
from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import FUSE
from tests.sglang.worker import environment, forked_servers, in_sglang
from tests.vllm.test_formats import BF16, FAMILIES, SIZES

CHECKPOINT = Checkpoint("shuffled", exclude=(), intermediate=256, layers=(0, 1, 2))
SMALL_SERVER = (
    "--grammar-backend=none",
    *("--disable-radix-cache", "--skip-server-warmup", "--random-seed=0", "--watchdog-timeout=900"),
    *("--context-length=128", "--max-total-tokens=1024", "--max-running-requests=4"),
)
FLAGS = ("--quantization=mxfp4_moe", "--enable-metrics", *SMALL_SERVER)
FLAGS_BY_BACKEND = {
    "reference": (
        *("--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule"),
        "--sleep-on-idle",  # or the scheduler spins, on a core that the test needs
    ),
    "hopper": (
        *("--attention-backend=triton", "--sampling-backend=pytorch", "--chunked-prefill-size=128"),
        *("--cuda-graph-max-bs-decode=4", "--cuda-graph-bs-prefill", "32", "128"),
    ),
}
ON_THE_CPU = (*SMALL_SERVER, *FLAGS_BY_BACKEND["reference"])
has_kernels = pytest.mark.skipif(
    not find_spec("sgl_kernel"), reason="needs a GPU, and SGLang's own environment: '.[sglang]'"
)


@contextmanager
def serving(tmp_path, backend):
    model, key = CHECKPOINT.write(tmp_path / "model"), secrets.token_hex()
    flags = [
        *FLAGS,
        FUSE,
        *FLAGS_BY_BACKEND[backend],
        f"--admin-api-key={key}",
    ]  # updates need a key
    variables = ONE_HOST if backend == "hopper" else environment()
    with launch("sglang", str(model), flags, variables, tmp_path / "log") as run:
        yield replace(run.wait_until_ready(900), key=key)


@contextmanager
def serving_on_the_cpu(folder, *flags, **variables):
    flags = ["--quantization=mxfp4_moe", *ON_THE_CPU, *flags]
    variables, log = environment() | variables, folder / "log"
    with forked_servers(), launch("sglang", str(folder / "model"), flags, variables, log) as run:
        yield run.wait_until_ready(900)


def complete(server, **options):
    sampling = {"max_new_tokens": GENERATED_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompts(), "sampling_params": sampling, **options}
    replies = server.request("/generate", body | {"return_logprob": True, "logprob_start_len": 0})
    completions = []
    for prompt, reply in zip(prompts(), replies, strict=True):
        details = reply["meta_info"]
        scored = [*details["input_token_logprobs"][1:], *details["output_token_logprobs"]]
        completions.append(Completion(prompt, reply["output_ids"], [entry[0] for entry in scored]))
    return completions


def agreement_with(checkpoint, server, folder, **options):
    agreement = compare(checkpoint.write_decoded(folder / "decoded"), complete(server, **options))
    print(agreement)
    return agreement


@in_sglang
def test_serving_and_updating(tmp_path):
    """tests/deploy starts a server from nothing."""
    # It is imported already, and would otherwise keep each process's metrics apart.
    values.ValueClass = values.MultiProcessValue()
    with forked_servers(), serving(tmp_path, "reference") as server:
        serve_and_update(server, tmp_path, "reference")


@pytest.mark.gpu
@has_kernels
def test_serving_and_updating_on_the_gpu(tmp_path):
    with serving(tmp_path, "hopper") as server:
        serve_and_update(server, tmp_path, "hopper")


def serve_and_update(server, tmp_path, backend):
    assert backend != "hopper" or re.search(
        r"Capture .*CUDA graph end", server.log.read_text(), re.I
    )
    assert server.plans().startswith(f"backend {backend}, precision bf16, 17 experts")
    assert "shared expert fused; plugin" in server.plans()
    assert "mxfp4_moe router: SGLang's" in server.log.read_text()
    assert "Online mxfp4_moe quantization" not in server.log.read_text()
    assert agreement_with(CHECKPOINT, server, tmp_path).holds

    new = replace(CHECKPOINT, seed=1)
    assert not agreement_with(new, server, tmp_path).holds
    update = {"model_path": str(new.write(tmp_path / "new"))}
    assert server.request("/update_weights_from_disk", update)["success"]
    assert agreement_with(new, server, tmp_path).holds

    lost = "model.layers.2.mlp.experts.5.up_proj.weight_scale"
    update = {"model_path": str(CHECKPOINT.write(tmp_path / "damaged", without=lost))}
    with pytest.raises(ServerError, match=f"the old weights serve on: .*lacks {lost}"):
        server.request("/update_weights_from_disk", update)
    assert agreement_with(new, server, tmp_path).holds

    nan = {lost: torch.full_like(new.tensors[lost], 255)}  # which no header shows
    save_file(CHECKPOINT.tensors | nan, tmp_path / "damaged/model.safetensors")
    with pytest.raises(ServerError, match=r"scale byte 255.*Rolled back to original weights"):
        server.request("/update_weights_from_disk", update)
    assert agreement_with(new, server, tmp_path).holds

    server.request("/begin_weight_update", {})
    tensors = list(CHECKPOINT.tensors.items())
    for bucket in (tensors[::2], tensors[1::2]):  # these part codes from their scales
        payload = base64.b64encode(pickle.dumps(bucket)).decode()
        server.request("/update_weights_from_tensor", {"serialized_named_tensors": [payload]})
    assert server.request("/end_weight_update", {})["success"]
    assert agreement_with(CHECKPOINT, server, tmp_path).holds
    assert_metrics(server, backend, ok=2, refused=1, failed=1)

    body = {"model": "default", "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
    assert server.request("/v1/completions", body)["usage"]["completion_tokens"] == 4

    # The folder that it serves from has been overwritten, so there is nothing to roll back to.
    update = {"model_path": str(tmp_path / "new")}
    save_file(CHECKPOINT.tensors | nan, tmp_path / "new/model.safetensors")
    with pytest.raises(ServerError, match="Rollback failed"):
        server.request("/update_weights_from_disk", update)
    assert not server.is_ready()
    with pytest.raises(ServerError):
        server.request("/v1/completions", body)


@in_sglang
def test_mixtral_as_transformers_saves_it(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = SIZES | FAMILIES["mixtral"] | {"sliding_window": None}  # SGLang's Mixtral has none
    config = AutoConfig.for_model("mixtral", **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    architecture = json.loads((tmp_path / "config.json").read_text())
    BF16.write(tmp_path, architecture, load_file(tmp_path / "model.safetensors"))
    with serving_on_the_cpu(tmp_path) as server:
        assert server.plans().startswith("backend reference, precision bf16, 8 experts")
        completions = complete(server)
    agreement, with_original = (compare(tmp_path / to, completions) for to in ("decoded", "model"))
    print(agreement, with_original)
    assert agreement.holds
    assert agreement.prefill < with_original.prefill / 2  # so the experts do count


@pytest.mark.parametrize(
    ("flags", "experts", "intermediate"),
    [
        ("--dp-size=2", 8, 224),
        ("--tp-size=2 --attn-dp-size=2 --dist-init-addr={}", 8, 128),
        ("--tp-size=2 --attn-dp-size=2 --dist-init-addr={} --ep-size=2", 4, 224),
    ],
    ids=["replicas", "attention", "attention with EP"],
)
@in_sglang
def test_gpt_oss_with_data_parallelism(tmp_path, flags, experts, intermediate):
    from sglang.srt.utils.network import get_free_port_below_ephemeral

    sinks.register_attention()
    model = TinyGptOss()
    model.write(tmp_path / "model")
    # It would otherwise count its ports up from the server's, where any connection may hold one.
    flags = [*flags.format(f"127.0.0.1:{get_free_port_below_ephemeral()}").split(), sinks.FLAG]
    variables = {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # or it wants a NUMA node for each rank
        "TIKTOKEN_ENCODINGS_BASE": str(tmp_path),  # or it would download one
    }
    # On a CPU alone, SGLang would widen the config's experts until the ranks have equal shares.
    unpadded = mock.patch("sglang.srt.configs.update_config.DEFAULT_MOE_PADDING_SIZE", 1)
    # It sums through gloo only if it has no NCCL communicator, not even a disabled one.
    nccl = "sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"
    no_nccl = mock.patch(nccl, return_value=None)
    with unpadded, no_nccl, serving_on_the_cpu(tmp_path, *flags, **variables) as server:
        assert f"{experts} experts, hidden 320, intermediate {intermediate}," in server.plans()
        assert agreement_with(model, server, tmp_path).holds  # the ranks take turns
        assert agreement_with(model, server, tmp_path, routed_dp_rank=1).holds  # rank 0 idles


@pytest.mark.gpu
@has_kernels
def test_gpt_oss(tmp_path):
    """With SGLang's own attention: only a GPU's has sinks."""
    model, key = TinyGptOss(), secrets.token_hex()
    flags = [*FLAGS, *FLAGS_BY_BACKEND["hopper"]]
    variables = ONE_HOST | {"TIKTOKEN_ENCODINGS_BASE": str(tmp_path)}  # or it would download one
    folder, log = str(model.write(tmp_path / "model")), tmp_path / "log"
    with launch("sglang", folder, [*flags, f"--admin-api-key={key}"], variables, log) as run:
        server, new = replace(run.wait_until_ready(900), key=key), replace(model, seed=1)
        assert server.plans().startswith("backend hopper, precision bf16, 8 experts")
        assert agreement_with(model, server, tmp_path).holds
        update = {"model_path": str(new.write(tmp_path / "new"))}
        assert server.request("/update_weights_from_disk", update)["success"]
        assert agreement_with(new, server, tmp_path).holds
