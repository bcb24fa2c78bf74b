"""SGLang finds a tensor's loader by name, on a parameter. Some of ours exist only for that."""

from collections.abc import Callable

import torch


def attach_loader(layer: torch.nn.Module, name: str, loader: Callable[..., None]) -> None:
    """Send the tensors that SGLang calls `name` to `loader`, through an empty parameter if new."""
    if not hasattr(layer, name):
        empty = torch.empty(0, dtype=torch.uint8)
        layer.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))
    getattr(layer, name).weight_loader = loader
