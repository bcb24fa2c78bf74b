"""Gives SGLang's PyTorch attention the sinks that gpt-oss needs, so that a CPU can serve it."""

from functools import partial
from unittest import mock

import torch

# SGLang refuses `torch_native` for gpt-oss, but falls back to it from this, lacking AMX kernels.
FLAG = "--attention-backend=intel_amx"


def register_attention():
    """For the rest of this process and those forked from it."""
    from sglang.srt.layers.attention import torch_native_backend as native
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    class WithSinks(native.TorchNativeAttnBackend):
        def forward(self, *arguments, sinks, **options):
            with mock.patch.object(native, "scaled_dot_product_attention", partial(_attend, sinks)):
                return super().forward(*arguments, **options)

        def get_cpu_graph_seq_len_fill_value(self):
            """Data-parallel attention pads with it. This is the AMX backend's."""
            return 1

    register_attention_backend("torch_native")(WithSinks)


def _attend(sinks, query, key, value, *, attn_mask, enable_gqa, scale, is_causal):
    """A head's sink is one more logit in its softmax, with no value."""
    key, value = (t.float().repeat_interleave(len(sinks) // t.shape[1], 1) for t in (key, value))
    logits = query.float() @ key.mT * scale
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        logits = logits.masked_fill(~attn_mask, -torch.inf)
    total = logits.logsumexp(-1, keepdim=True).logaddexp(sinks.float()[:, None, None])
    return ((logits - total).exp() @ value).to(query.dtype)
