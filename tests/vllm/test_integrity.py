"""No answer comes from weights that are not whole: at start-up, or after a reload."""

import time
from dataclasses import replace
from functools import cache

import pytest
import torch

from mxfp4_moe_plugin.core.errors import ServerError
from mxfp4_moe_plugin.tools.demo.agreement import compare, prompts
from mxfp4_moe_plugin.tools.demo.server import serve
from mxfp4_moe_plugin.tools.demo.target import CPU_TRIAL, GPU_DEFAULT_MODE
from mxfp4_moe_plugin.tools.harness.tiny_model import TinyModel, save_checkpoint
from tests.checkpoint import exports
from tests.metrics import assert_metrics
from tests.vllm import layers
from tests.vllm.engines import GPU_ENGINE, assert_agrees, complete, engine, start
from tests.vllm.worker import on_cpu, on_fresh_cpu, on_fresh_gpu

MODEL = TinyModel()
NEXT = replace(MODEL, seed=1)
NORM = "model.layers.1.post_attention_layernorm.weight"
SCALE = "model.layers.2.mlp.experts.5.up_proj.weight_scale"
MODES = pytest.mark.parametrize("mode", ["layerwise", "direct"])
tensors_of = cache(TinyModel.tensors)  # each faulty checkpoint would draw and quantise them anew


def write_changed(folder, model, changes, config=None):
    """None leaves a tensor out."""
    tensors = {name: new for name, new in (tensors_of(model) | changes).items() if new is not None}
    save_checkpoint(folder, config or model.config(), tensors)
    return str(folder)


def with_nan_scale(folder):
    """A fault that no header shows."""
    return write_changed(folder, NEXT, {SCALE: torch.full_like(tensors_of(NEXT)[SCALE], 255)})


def reload(llm, path):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})


@pytest.mark.parametrize(
    ("is_bf16", "lost", "named"),
    [
        (True, NORM, NORM),
        (True, "model.layers.0.mlp.up_proj.weight", r"matrix 2 of the 2 in \S+0.mlp.gate_up_proj"),
        (False, "model.layers.1.self_attn.o_proj.weight", r"\S+1.self_attn.o_proj.weight"),
        (False, "model.layers.2.mlp.gate.e_score_correction_bias", r"\S+correction_bias"),
    ],
)
@on_cpu
def test_any_missing_tensor_is_refused_by_name(tmp_path, is_bf16, lost, named):
    if is_bf16:
        tensors = {name: weight for name, weight in MODEL.weights() if name != lost}
        save_checkpoint(tmp_path, MODEL.architecture(), tensors)
    else:
        write_changed(tmp_path, MODEL, {lost: None})
    with pytest.raises(ValueError, match=f"the checkpoint lacks {named}"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("5.down_proj", r"6 of the 16 in \S+w2_weight"),
        ("0.up_proj", r"2 of the 32 in \S+w13_weight"),
    ],
)
@on_cpu
def test_so_is_an_expert_of_a_layer_that_keeps_vllms_method(tmp_path, lost, named):
    config = exports.quark_config([*exports.ROUTER_AND_HEAD, "re:.*self_attn", "re:model.layers.2"])
    encoders = {"model.layers.2.mlp.*_proj": exports.floats, exports.MLPS: exports.mxfp4}
    weights = {name: w for name, w in MODEL.weights() if f"2.mlp.experts.{lost}" not in name}
    exports.Export(config, encoders).write(tmp_path, MODEL.architecture(), weights)
    with pytest.raises(ValueError, match=f"the checkpoint lacks matrix {named}"):
        start(tmp_path / "model")


@on_cpu
def test_tying_excuses_the_head_and_not_the_embedding(tmp_path):
    lost = {"lm_head.weight": None, "model.embed_tokens.weight": None}
    write_changed(tmp_path, MODEL, lost, MODEL.config() | {"tie_word_embeddings": True})
    with pytest.raises(ValueError, match=r"lacks model\.embed_tokens\.weight\. "):
        start(tmp_path)


@on_cpu
def test_after_a_deep_sleep_no_old_weights_are_left_to_serve_on(tmp_path):
    MODEL.write(tmp_path / "model")
    with engine(tmp_path / "model") as llm:
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(ValueError, match="a sleep has discarded the old ones"):
            reload(llm, tmp_path / "nowhere")
        with pytest.raises(RuntimeError, match="the weights are not whole"):
            complete(llm)


def refuse_then_fail(folder, mode, **options):
    MODEL.write(folder / "model")
    faults = {
        f"lacks {SCALE}": write_changed(folder / "a", NEXT, {SCALE: None}),
        f"lacks {NORM}": write_changed(folder / "b", NEXT, {NORM: None}),
        rf"{NORM} has the shape \[8\]": write_changed(folder / "c", NEXT, {NORM: torch.ones(8)}),
        "MXFP4 in the plain layout": write_changed(folder / "d", replace(NEXT, layout="plain"), {}),
        "nowhere": folder / "nowhere",
    }
    with engine(folder / "model", {"VLLM_RELOAD_MODE": mode}, **options) as llm:
        for message, path in faults.items():
            with pytest.raises(ValueError, match=f"the old weights serve on: .*{message}"):
                reload(llm, path)
        assert_agrees(llm, MODEL, folder)

        with pytest.raises(ValueError, match="the scale byte 255"):
            reload(llm, with_nan_scale(folder / "e"))
        with pytest.raises(RuntimeError, match="the weights are not whole"):
            complete(llm)


@MODES
@on_cpu
def test_headers_are_refused_first_and_a_later_failure_stops_all_answers(tmp_path, mode):
    with layers.hopper_layout_on_cpu():
        refuse_then_fail(tmp_path, mode)


@MODES
@on_fresh_gpu
def test_the_same_under_cuda_graphs(tmp_path, mode):
    refuse_then_fail(tmp_path, mode, **GPU_ENGINE)


@on_cpu
def test_after_dummy_weights_a_reload_must_still_bring_every_tensor(tmp_path):
    path = write_changed(tmp_path, MODEL, {NORM: None})
    with engine(tmp_path, {"VLLM_RELOAD_MODE": "layerwise"}, load_format="dummy") as llm:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        with pytest.raises(ValueError, match=f"lacks {NORM}"):
            reload(llm, path)


@on_fresh_cpu
def test_a_server_counts_its_reloads_and_ends_after_one_that_fails_halfway(tmp_path):
    serve_and_reload(tmp_path, CPU_TRIAL, "reference")


@pytest.mark.gpu
def test_the_same_on_the_gpu(tmp_path):
    serve_and_reload(tmp_path, GPU_DEFAULT_MODE, "hopper")


def serve_and_reload(folder, target, backend):
    MODEL.write(folder / "model")
    NEXT.write(folder / "next")
    NEXT.write_decoded(folder / "decoded")
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_RELOAD_MODE": "direct"}
    with serve(
        folder / "model", folder / "log", target.flags, target.environment | variables
    ) as server:

        def reload(path):
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
            server.request("/collective_rpc", body)

        reload(folder / "next")
        with pytest.raises(ServerError, match=f"answered 500.*lacks {SCALE}"):
            reload(write_changed(folder / "short", MODEL, {SCALE: None}))
        assert compare(folder / "decoded", server.complete(prompts())).holds
        assert_metrics(server, backend, ok=1, refused=1, failed=0)

        with pytest.raises(ServerError, match=r"answered 500.*the scale byte 255"):
            reload(with_nan_scale(folder / "damaged"))
        time.sleep(2)
        assert not server.is_ready()
        with pytest.raises(ServerError):
            server.complete(prompts())
