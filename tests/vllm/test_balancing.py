"""vLLM's own exchange of experts between two ranks."""

import pytest
import torch

from tests.vllm import layers
from tests.vllm.ranks import RANKS, run_on_ranks
from tests.vllm.worker import on_fresh_cpu

# The expert in each of ten places, five to a rank. Two experts have a second copy.
FIRST = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 0, 1])
BALANCED = torch.tensor([7, 3, 5, 1, 6, 2, 3, 0, 4, 5])


def assert_serves(layer, runner, placement, weights):
    """Tokens take turns among an expert's copies, as vLLM's router has them do."""
    places = [(placement == expert).nonzero().flatten() for expert in range(len(weights.w13))]
    runner.eplb_state.logical_to_physical_map = torch.nn.utils.rnn.pad_sequence(places, True, -1)
    batch = layers.random_batch()
    ids = [
        [-1 if id_ < 0 else int(places[id_][token % len(places[id_])]) for id_ in row]
        for token, row in enumerate(batch.topk_ids.tolist())
    ]
    total = layers.forward(layer, batch._replace(topk_ids=torch.tensor(ids))).float()
    torch.distributed.all_reduce(total)
    layers.assert_matches_reference(total, weights, batch)


def balance(rank, config):
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    weights = layers.random_weights(seed=1)
    layer = layers.build(enable_eplb=True, num_redundant_experts=2)
    layers.load(layer, layers.random_weights())
    runner = config.compilation_config.static_forward_context[layer.layer_name]
    addresses = layers.addresses(layer)
    assert_serves(layer, runner, FIRST, layers.random_weights())
    layers.reload(layer, layers.stored_tensors(weights))
    assert_serves(layer, runner, FIRST, weights)

    rows, group = [layer.get_expert_weights()], get_ep_group()
    buffers = [torch.full_like(tensor, 0xFF) for tensor in rows[0]]
    communicator = create_eplb_communicator(group, "torch_gloo", rows, buffers)
    rearrange_expert_weights_inplace(
        FIRST[None], BALANCED[None], rows, buffers, group.cpu_group, communicator
    )
    assert_serves(layer, runner, BALANCED, weights)
    assert layers.addresses(layer) == addresses

    with pytest.raises(ValueError, match="cannot be reloaded once load balancing has moved"):
        layers.reload(layer, layers.stored_tensors(weights))


@on_fresh_cpu
def test_packed_experts_move_between_ranks_and_then_refuse_a_reload():
    run_on_ranks(balance, tensor_parallel_size=RANKS, enable_expert_parallel=True, enable_eplb=True)
