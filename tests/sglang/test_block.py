"""DeepSeek-V3's MoE block with all 256 experts: on the GPU under graphs, and on the CPU."""

import pytest
import torch

from mxfp4_moe_plugin.layouts.hopper import HopperLayout
from tests.sglang.blocks import (
    PREFIX,
    assert_close,
    build_block,
    expected_output,
    inputs,
    moe_block,
)
from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import FUSE, keep_weights_in, load, start, update
from tests.sglang.worker import in_sglang


def record(block, x):
    """A function that runs `block` on what `x` then holds: on the GPU, by replaying a graph."""
    from sglang.srt.model_executor.runner import model_capture_mode

    if not x.is_cuda:
        return lambda: block(x)
    graph = torch.cuda.CUDAGraph()
    with model_capture_mode():  # a separate shared expert then takes the second stream
        block(x)  # SGLang compiles its router's kernels at first use
        with torch.cuda.graph(graph):
            out = block(x)

    def replay():
        out.fill_(torch.nan)
        graph.replay()
        return out

    return replay


@pytest.mark.parametrize("is_fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@in_sglang
@torch.no_grad()
def test_recorded_calls_match_the_reference_before_and_after_an_update(tmp_path, device, is_fused):
    # On the GPU, one of DeepSeek-V3's eight tensor-parallel ranks.
    hidden, intermediate, sizes = (
        (7168, 256, (1, 8, 64, 1024)) if device == "cuda" else (64, 64, (5,))
    )
    first, second = (
        Checkpoint("shuffled", (), 256, hidden, intermediate, (1,), seed, device) for seed in (0, 1)
    )
    keep_weights_in(HopperLayout())
    unasked = [] if device == "cuda" else [FUSE]
    flags = unasked if is_fused else ["--disable-shared-experts-fusion"]
    model, block = build_block(start(first.write_config(tmp_path), *flags, device=device), device)

    def load_block(checkpoint, names):
        # From host memory, SGLang loads with many threads.
        update(model, {name: checkpoint.tensors[name].cpu() for name in names})

    load_block(first, [name for name in first.tensors if name.startswith(PREFIX)])
    dispatcher = block.experts.quant_method.dispatcher
    assert dispatcher.backend.name == {"cuda": "hopper", "cpu": "reference"}[device]
    assert (dispatcher.layer.shape.experts, block.experts.top_k) == (256 + is_fused, 8 + is_fused)
    buffers = [inputs(tokens, hidden, device) for tokens in sizes]
    calls = [record(block, x) for x in buffers]

    def check(weights, seed):
        for x, call in zip(buffers, calls, strict=True):
            x.copy_(inputs(len(x), hidden, seed=seed))
            assert_close(call(), expected_output(block, weights, x))

    check(first.decoded, seed=1)
    changed = (f"{PREFIX}.experts.1", f"{PREFIX}.shared_experts")  # 111 routed experts of 256
    load_block(second, [name for name in second.tensors if name.startswith(changed)])
    news = {name: weight for name, weight in second.decoded.items() if name.startswith(changed)}
    check(first.decoded | news, seed=2)


@in_sglang
@torch.no_grad()
def test_padding_rows_and_empty_batches(tmp_path):
    block = moe_block(load(Checkpoint().write(tmp_path), FUSE))
    x = inputs(4)
    routing = block.topk(x, block.gate(x))
    whole = block.experts(x, routing)
    x[2:], routing.topk_ids[2:] = torch.nan, -1
    assert torch.equal(block.experts(x, routing), torch.cat([whole[:2], torch.zeros(2, 256)]))
    assert block(x[:0]).shape == (0, 256)
