"""Several ranks of vLLM's MoE layer, each in a forked process, joined by gloo."""

import tempfile
from contextlib import contextmanager

import torch

from tests.vllm.layers import hopper_layout_on_cpu

RANKS = 2


def run_on_ranks(body, *arguments, **parallel):
    """Call `body(rank, config, *arguments)` on each. `parallel` alters the `ParallelConfig`."""

    def main(rank, rendezvous):
        with hopper_layout_on_cpu(), _world(rank, rendezvous, parallel) as config:
            body(rank, config, *arguments)

    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"
        torch.multiprocessing.start_processes(main, (rendezvous,), RANKS, start_method="fork")


@contextmanager
def _world(rank, rendezvous, parallel):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    config = VllmConfig()
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(RANKS, rank, rendezvous, rank, backend="gloo")
        # Set only now, or data parallelism would look for a port of its own.
        for name, value in parallel.items():
            setattr(config.parallel_config, name, value)
        tensor_ranks = config.parallel_config.tensor_parallel_size
        config.parallel_config.data_parallel_rank = rank // tensor_ranks
        initialize_model_parallel(tensor_ranks, 1)
        yield config
        torch.distributed.barrier()
