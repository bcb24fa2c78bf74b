"""The two collectives that data parallelism needs and vLLM's CPU communicator lacks."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class CpuTrialCommunicator(CpuCommunicator):
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        """Join the ranks' tensors, or each of a list of them. Their sizes may differ."""
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        parts: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(parts, input_.clone(), group=self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = input_.to(torch.float32, copy=True)
        torch.distributed.all_reduce(total, group=self.cpu_group)
        parts = total.split(sizes or input_.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].to(input_.dtype)
