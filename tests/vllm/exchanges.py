"""Stand-ins for the all-to-all libraries, which need several GPUs. They send through gloo.

Each follows what vLLM's own prepare-and-finalize class expects of its library, and fills all
that the library leaves undefined with garbage.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tests.vllm.ranks import RANKS

_MOE = "vllm.model_executor.layers.fused_moe"
_NO_EVENT = SimpleNamespace(event=None)


class _Exchange:
    def __init__(self, experts, max_tokens):
        self.experts, self.local = experts, experts // RANKS
        self.first = dist.get_rank() * self.local
        self.capacity = RANKS * max_tokens
        self.num_max_tokens_per_rank = max_tokens

    def _gather(self, *tensors):
        parts = [None] * RANKS
        dist.all_gather_object(parts, [tensor.clone() for tensor in tensors])
        self._sizes = [len(part[0]) for part in parts]
        return map(torch.cat, zip(*parts, strict=True))

    def _reduce(self, tokens, rows):
        total = torch.zeros(sum(self._sizes), rows.shape[1]).index_add_(0, tokens, rows.float())
        dist.all_reduce(total)
        return total.split(self._sizes)[dist.get_rank()].to(torch.bfloat16)

    def _is_local(self, ids):
        return (ids >= self.first) & (ids < self.first + self.local)


class _ByExpert(_Exchange):
    """DeepEP's low-latency mode, NIXL and Mooncake."""

    def dispatch(self, x, ids, *unused, **options):
        assert x.dtype == torch.bfloat16 and not options["use_fp8"]
        x, ids = self._gather(x, ids)
        self._pairs = [
            (ids == self.first + expert).nonzero(as_tuple=True) for expert in range(self.local)
        ]
        received = x.new_full((self.local, self.capacity, x.shape[1]), torch.nan)
        for rows, (tokens, _) in zip(received, self._pairs, strict=True):
            rows[: len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in self._pairs], dtype=torch.int32)
        return received, counts, "handle", None, lambda: None

    def combine(self, results, ids, weights, handle, *, out, **unused):
        (weights,) = self._gather(weights)
        weighted = [
            rows[: len(tokens)] * weights[tokens, slots, None]
            for rows, (tokens, slots) in zip(results, self._pairs, strict=True)
        ]
        out.copy_(self._reduce(torch.cat([pair[0] for pair in self._pairs]), torch.cat(weighted)))
        return out, None, lambda: None

    low_latency_dispatch, low_latency_combine = dispatch, combine


class _ByToken(_Exchange):
    def _receive(self, x, ids, weights, rows=None, stale_id=0):
        """The tokens that have an expert here, followed by garbage up to `rows`."""
        x, ids, weights = self._gather(x, ids, weights)
        self._tokens = self._is_local(ids).any(1).nonzero().flatten()
        spare = (0, 0, 0, (rows or len(self._tokens)) - len(self._tokens))
        return [
            torch.nn.functional.pad(tensor[self._tokens], spare, value=garbage)
            for tensor, garbage in ((x, torch.nan), (ids, stale_id), (weights, torch.nan))
        ]

    def _send_back(self, results):
        return self._reduce(self._tokens, results[: len(self._tokens)])

    def _local_ids(self, ids):
        return torch.where(self._is_local(ids), ids - self.first, -1)

    def _count(self):
        return torch.tensor([len(self._tokens)], dtype=torch.int32)


class _DeepEp(_ByToken):
    capture = None

    def combine(self, x, **unused):
        return self._send_back(x), None, _NO_EVENT


class _DeepEpHighThroughput(_DeepEp):
    def get_dispatch_layout(self, **unused):
        return (None,) * 5

    def dispatch(self, x, topk_idx, topk_weights, **unused):
        x, ids, weights = self._receive(x, topk_idx, topk_weights)
        ids = self._local_ids(ids)
        counts = [int((ids == expert).sum()) for expert in range(self.local)]
        return x, ids, weights, counts, "handle", _NO_EVENT


class _DeepEpV2(_DeepEp):
    def dispatch(self, x, topk_idx, topk_weights, num_max_tokens_per_rank, **unused):
        rows = RANKS * num_max_tokens_per_rank
        x, ids, weights = self._receive(x, topk_idx, topk_weights, rows, self.first)
        handle = SimpleNamespace(psum_num_recv_tokens_per_scaleup_rank=self._count())
        return x, self._local_ids(ids), weights, handle, _NO_EVENT


def _globalize(ids, counts, first, experts):
    """vLLM does this for DeepEP v2 in a Triton kernel."""
    is_used = torch.arange(len(ids))[:, None] < counts[-1]
    return torch.where((ids >= 0) & is_used, ids + first, -1)


class _Mori(_ByToken):
    def dispatch(self, x, weights, scales, ids, return_routing=False):
        x, ids, weights = self._receive(x, ids, weights, self.capacity, self.first)
        return x, weights, None, ids, self._count(), *["routing"] * return_routing

    def combine(self, results, *unused, routing=None):
        return (self._send_back(results),)

    def combine_in_view(self):
        return torch.empty(0, 0)


class _FlashInfer(_ByToken):
    def dispatch(self, x, ids, weights, hidden_states_scale, runtime_max_tokens_per_rank):
        rows = RANKS * runtime_max_tokens_per_rank
        x, ids, weights = self._receive(x, ids, weights, rows, self.experts)
        return SimpleNamespace(
            hidden_states=x, hidden_states_scale=None, topk_ids=ids, topk_weights=weights
        )

    def combine(self, results, output):
        return output.copy_(self._send_back(results))

    def get_combine_input_buffer(self, dtype):
        return torch.empty(0)


# By the name of vLLM's module for it: the --all2all-backend and the library.
EXCHANGES = {
    "deepep_ll": ("deepep_low_latency", _ByExpert),
    "nixl_ep": ("nixl_ep", _ByExpert),
    "mooncake_ep": ("mooncake_ep", _ByExpert),
    "deepep_ht": ("deepep_high_throughput", _DeepEpHighThroughput),
    "deepep_v2": ("deepep_v2", _DeepEpV2),
    "mori": ("mori_low_latency", _Mori),
    "mori_epv2": ("mori", _Mori),
    "flashinfer_nvlink_one_sided": ("flashinfer_nvlink_one_sided", _FlashInfer),
    "flashinfer_nvlink_two_sided": ("flashinfer_nvlink_two_sided", _FlashInfer),
}


def install(name, experts, max_tokens):
    """Make vLLM's module `name` usable in this process, for good."""
    from vllm.distributed import get_ep_group
    from vllm.distributed.device_communicators import all2all

    for library in ("deep_ep", "nixl_ep", "mori", "flashinfer.fused_moe"):
        sys.modules[library] = mock.MagicMock(topk_idx_t=torch.int64)
    module = importlib.import_module(f"{_MOE}.prepare_finalize.{name}")
    module._globalize_recv_topk_idx = _globalize
    torch.cuda.is_current_stream_capturing = lambda: False
    # It imports these only on a GPU.
    names = vars(importlib.import_module(f"{_MOE}.all2all_utils"))
    names.update(vars(module) | names)

    library = EXCHANGES[name][1](experts, max_tokens)
    sides = "One" if "one_sided" in name else "Two"
    manager = mock.Mock(__class__=getattr(all2all, f"FlashInferNVLink{sides}SidedManager"))
    manager.rank = dist.get_rank()
    manager.world_size = manager.dp_world_size = manager.max_num_ep_ranks = RANKS
    manager.get_handle.return_value = manager.get_communication.return_value = library
    get_ep_group().device_communicator.all2all_manager = manager
