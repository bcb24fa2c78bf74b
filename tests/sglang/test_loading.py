"""Damaged checkpoints are refused by name, and updates leave the weights where they are."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mxfp4_moe_plugin.layouts.hopper import HopperLayout
from mxfp4_moe_plugin.layouts.shuffled import ShuffledLayout
from tests.sglang.blocks import assert_block_matches, moe_block
from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import FUSE, keep_weights_in, load, load_model, start, update
from tests.sglang.worker import in_sglang

EXPERT = "model.layers.1.mlp.experts.7"
SHARED = "model.layers.1.mlp.shared_experts"
DENSE = "model.layers.0.mlp"


@in_sglang
def test_damaged_checkpoints(tmp_path):
    checkpoint = Checkpoint()
    config = start(checkpoint.write(tmp_path), FUSE)

    def refuses(message, **damage):
        checkpoint.write(tmp_path, **damage)
        with pytest.raises(ValueError, match=message):
            load_model(config)

    def changed(name, change):
        return {name: change(checkpoint.tensors[name]).contiguous()}

    for prefix in (EXPERT, SHARED, DENSE):
        codes, scales = (f"{prefix}.down_proj.{suffix}" for suffix in ("weight", "weight_scale"))
        refuses(f"lacks {scales}", without=scales)
        refuses(f"{codes} is torch.bfloat16", tensors=changed(codes, torch.Tensor.bfloat16))
        refuses(f"{codes} has the shape", tensors=changed(codes, lambda tensor: tensor[1:]))
        refuses(f"{scales} holds the scale byte 255", tensors=changed(scales, lambda t: t | 255))
    refuses(f"lacks {EXPERT}.gate_proj.weight,", without=EXPERT)
    refuses(rf"lacks {DENSE}.gate_up_proj.weight \(shard 1\)", without=f"{DENSE}.up_proj")


@pytest.mark.parametrize(
    ("format_", "layout"),
    [("shuffled", HopperLayout), ("compressed-tensors", ShuffledLayout), ("fp8", HopperLayout)],
)
@in_sglang
def test_whole_and_partial_updates(tmp_path, format_, layout):
    keep_weights_in(layout())
    old = Checkpoint(format_)
    new = replace(old, seed=1)
    model = load(old.write(tmp_path), FUSE)
    block = moe_block(model)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]

    update(model, dict(reversed(new.tensors.items())))  # each scale before its weight
    assert_block_matches(block, new.decoded)
    update(model, {})
    assert_block_matches(block, new.decoded)
    some = "model.layers.1.mlp.experts.1"
    update(model, {name: t for name, t in old.tensors.items() if name.startswith(some)})
    olds = {name: weight for name, weight in old.decoded.items() if name.startswith(some)}
    assert_block_matches(block, new.decoded | olds)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


@in_sglang
@torch.no_grad()
def test_an_update_that_stops_halfway_cannot_be_served(tmp_path):
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.model_runner_components import weight_updater

    checkpoint = Checkpoint()
    model = load(checkpoint.write(tmp_path))
    for name in (f"{DENSE}.down_proj.weight", f"{EXPERT}.up_proj.weight"):
        with pytest.raises(ValueError, match=f"lacks {name.rsplit('.', 2)[0]}"):
            update(model, {name: checkpoint.tensors[name]})
    with pytest.raises(RuntimeError, match="in the middle of a weight update"):
        ModelRunner.forward(SimpleNamespace(model=model), None)
    update(model, checkpoint.tensors)
    assert_block_matches(moe_block(model), checkpoint.decoded)
    assert "load_format='direct'" in weight_updater._direct_weight_update_error(model)


@in_sglang
@torch.no_grad()
def test_an_update_that_sglang_does_not_announce(tmp_path):
    """As its checkpoint engine does: several loads, then the post-processing."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    model, new = load(Checkpoint().write(tmp_path)), Checkpoint(seed=1)
    for start_ in range(3):  # these buckets part codes from their scales
        model.load_weights(list(new.tensors.items())[start_::3])
    DefaultModelLoader.postprocess_weights(model, torch.device("cpu"))
    assert_block_matches(moe_block(model), new.decoded)
