"""Which plan a layer runs at each token count."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from mxfp4_moe_plugin.backends.base import Backend, Plan
from mxfp4_moe_plugin.plans.file import Entry, builtin_files, parse
from mxfp4_moe_plugin.settings import Settings

logger = logging.getLogger(__name__)


def gpu_name(device: torch.device) -> str:
    """The name by which plan files know `device`."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class PlanTable:
    """The first entry that covers a call wins: the user's file, ours, then the default."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._entries: list[tuple[Entry, Plan]] = []
        if backend.layer.batch_invariant:  # only the defaults are chosen to round alike
            if settings.plans_path:
                logger.warning("mxfp4_moe: batch invariance leaves %s unused", settings.plans_path)
            return
        if settings.plans_path:
            self._entries += self._usable(settings.plans_content, settings.plans_path)
            if not self._entries:
                layer = backend.layer
                logger.warning(
                    "mxfp4_moe: %s has no usable entry for %s on %r (%s, %s); using built-in plans",
                    *(settings.plans_path, layer.shape, gpu_name(layer.device)),
                    *(backend.name, layer.precision),
                )
        for path in builtin_files():
            self._entries += self._usable(path.read_bytes(), path)

    def choose(self, tokens: int, top_k: int) -> Plan:
        for entry, plan in self._entries:
            if entry.covers(tokens, top_k):
                return plan
        return self._backend.default_plan(tokens, top_k)

    def plans(self) -> list[Plan]:
        """Every plan that `choose` can return."""
        from_files = [plan for _, plan in self._entries]
        return list(dict.fromkeys([*from_files, *self._backend.default_plans()]))

    def ranges(self, top_k: int, max_tokens: int) -> list[tuple[range, Plan]]:
        """The runs of token counts, up to `max_tokens`, that share a plan."""
        runs: list[tuple[range, Plan]] = []
        for tokens in range(1, max_tokens + 1):
            plan = self.choose(tokens, top_k)
            first = runs.pop()[0].start if runs and runs[-1][1] == plan else tokens
            runs.append((range(first, tokens + 1), plan))
        return runs

    def _usable(self, content: bytes, source: Path) -> Iterator[tuple[Entry, Plan]]:
        backend = self._backend
        for number, entry in enumerate(parse(content, source), 1):
            if not self._is_for_this_layer(entry):
                continue
            if entry.revision != backend.revision:
                logger.warning(
                    "mxfp4_moe: ignoring %s, entry %d: it was tuned for revision %d of the %s "
                    "kernels, which are now at revision %d",
                    *(source, number, entry.revision, backend.name, backend.revision),
                )
                continue
            try:
                yield entry, backend.make_plan(entry.precision, entry.plan)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{source}, entry {number}: {error}; see docs/plans.md") from None

    def _is_for_this_layer(self, entry: Entry) -> bool:
        layer, shape = self._backend.layer, self._backend.layer.shape
        return (
            entry.gpu.strip().casefold() == gpu_name(layer.device).casefold()
            and (entry.backend, entry.precision) == (self._backend.name, layer.precision)
            and (entry.hidden, entry.intermediate) == (shape.hidden, shape.intermediate)
            and entry.experts == shape.experts
            and (entry.global_experts or entry.experts) == layer.global_experts
        )
