"""`routed_scaling_factor` is applied exactly once, and never to the shared expert.

SGLang's DeepSeek block and router take each platform's branches, on the CPU. PyTorch stands in
for the routers' GPU kernels.
"""

import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.nn.functional import linear, pad

from tests.sglang.blocks import assert_block_matches, moe_block
from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import FUSE, load_model, start
from tests.sglang.worker import in_sglang

PLATFORMS = {
    "cpu": {},
    "cuda": {"is_cuda": True},
    "rocm": {"is_hip": True},
    "rocm-aiter": {"is_hip": True, "use_aiter": True},
}


def pretend(stack, is_cuda=False, is_hip=False, use_aiter=False):
    from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
    from sglang.srt.layers.moe import topk
    from sglang.srt.models import deepseek_v2
    from sglang.srt.runtime_context import override_platform

    def aiter_router(logits, bias, weights, ids, groups, kept_groups, renormalize, factor):
        """As `aiter.biased_grouped_topk`, which always applies the factor."""
        shares, chosen = topk.biased_grouped_topk_impl(
            logits, logits, bias, ids.shape[1], renormalize, groups, kept_groups
        )
        weights[:], ids[:] = shares * factor, chosen

    def append_shared(ids, weights, count, weight, first_id, num_token_non_padded):
        return pad(ids, (0, count), value=first_id), pad(weights, (0, count), value=weight)

    for patch in (
        override_platform(is_cuda=is_cuda, is_hip=is_hip),
        mock.patch.dict(os.environ, SGLANG_USE_AITER=str(int(use_aiter))),
        mock.patch.object(torch.cuda, "Stream", lambda: None),
        mock.patch.multiple(deepseek_v2, _is_cuda=is_cuda, _use_aiter=use_aiter),
        mock.patch.object(deepseek_v2.MoEGate, "forward", lambda g, x, *_: linear(x, g.weight)),
        mock.patch.multiple(topk, _is_hip=is_hip, _use_aiter=use_aiter),
        mock.patch.object(topk, "aiter_biased_grouped_topk", aiter_router, create=True),
        mock.patch.object(kernels, "fused_append_shared_experts", append_shared),
    ):
        stack.enter_context(patch)


@pytest.mark.parametrize("flags", [(), (FUSE,)], ids=["separate", "fused"])
@pytest.mark.parametrize("platform", PLATFORMS)
@in_sglang
def test_the_factor_is_applied_once(tmp_path, platform, flags):
    checkpoint = Checkpoint()
    config = start(checkpoint.write(tmp_path), *flags)
    with ExitStack() as stack:
        pretend(stack, **PLATFORMS[platform])
        block = moe_block(load_model(config))
        assert block.num_fused_shared_experts == len(flags)
        assert block.routed_scaling_factor_fused_in_topk == (platform in ("cuda", "rocm-aiter"))
        assert_block_matches(block, checkpoint.decoded)

        block.experts.w2_weight[:16] = 0  # the shared expert alone, which the others could hide
        silent = {n: torch.zeros_like(w) for n, w in checkpoint.decoded.items() if ".experts." in n}
        assert_block_matches(block, checkpoint.decoded | silent)


@in_sglang
def test_a_block_that_is_not_known_to_scale_its_output_is_refused(tmp_path):
    from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

    config = start(Checkpoint().write(tmp_path))
    DeepseekV2MoE.__name__ = "UnknownBlock"
    with pytest.raises(ValueError, match=r"routed_scaling_factor in UnknownBlock.*USE_AITER=1"):
        load_model(config)


@in_sglang
def test_on_cuda_a_router_that_ignores_our_request_is_refused(tmp_path):
    from sglang.srt.models import deepseek_v2

    def deaf_router(apply_routed_scaling_factor_on_output, **options):
        return router(**options)

    config = start(Checkpoint().write(tmp_path))
    router, deepseek_v2.TopK = deepseek_v2.TopK, deaf_router
    with ExitStack() as stack, pytest.raises(ValueError, match="routed_scaling_factor in Deep"):
        pretend(stack, is_cuda=True)
        load_model(config)
