"""Refuses new weights by their headers, while the old ones are still whole."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp4_moe_plugin.checkpoint.formats import Format, is_routed
from mxfp4_moe_plugin.checkpoint.inventory import Inventory
from mxfp4_moe_plugin.checkpoint.reading import open_source
from mxfp4_moe_plugin.checkpoint.reading.headers import Header
from mxfp4_moe_plugin.checkpoint.reading.index import PICKLES
from mxfp4_moe_plugin.checkpoint.reading.source import Source
from mxfp4_moe_plugin.core.errors import UsageError

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_FAULTS_SHOWN = 5
_NO_FAULT = "-"
_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


class ServedCheckpoint:
    """What a model was first loaded from. Its folder may since have been overwritten."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._format = config, Format.of(config)
        self._tensors: dict[str, torch.Tensor] = {}  # on meta; the config implies the experts'

    def record(self, weights: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if not self._may_be_absent(name):
                self._tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            yield name, tensor

    def why_not_reload(self, model: str, load_format: str, **hub_options: Any) -> str | None:
        """Pickles and object stores have no headers at hand, so their faults show only later."""
        if load_format not in _SAFETENSORS_FORMATS or "://" in model or _has_only_pickles(model):
            return None
        try:
            faults = list(self._faults(open_source(model, **hub_options)))
        except UsageError as error:
            faults = [str(error)]
        if not faults:
            return None
        return f"{model}: " + "; ".join(list(dict.fromkeys(faults))[:_FAULTS_SHOWN])

    def _faults(self, source: Source) -> Iterator[str]:
        if source.config_file in source.files:  # an engine does not read it again
            formats = self._format, Format.of(source.config)
            served, found = (f"{f.experts.kind} in the {f.layout} layout" for f in formats)
            if found != served:  # every tensor would then seem damaged too
                yield f"its experts are {found}, and this server takes {served}"
                return
        source.config = dict(self._config)
        inventory = Inventory.of(source)
        yield from inventory.faults()
        yield from self._differences(inventory.index.headers)

    def _differences(self, headers: Mapping[str, Header]) -> Iterator[str]:
        for name, old in self._tensors.items():
            if (new := headers.get(name)) is None:
                yield f"the checkpoint lacks {name}"
            elif not _converts(new, old.dtype):
                yield f"{name} is {new.dtype}, not {str(old.dtype).removeprefix('torch.')}"
            elif new.bits >= 8 and new.shape != old.shape:  # F4 counts nibbles
                yield f"{name} has the shape {list(new.shape)}, not {list(old.shape)}"
        for name in headers if self._tensors else ():  # none were seen under dummy weights
            if name not in self._tensors and not self._may_be_absent(name):
                yield f"the checkpoint has {name}, which the served one lacks"

    def _may_be_absent(self, name: str) -> bool:
        is_tied = self._config.get("tie_word_embeddings") and "lm_head" in name
        is_unread = self._format.is_mtp(name) or "rotary_emb" in name
        return bool(is_tied or is_unread or is_routed(name.rpartition(".")[0]))


class ReloadRefusal(NamedTuple):
    reason: str
    loss: str | None = None  # why the old weights cannot serve on, if they cannot

    def __str__(self) -> str:
        outcome = (
            f"the server stops, since {self.loss}" if self.loss else "the old weights serve on"
        )
        return f"the new weights were not loaded, and {outcome}: {self.reason}"


def on_any_rank(fault: str | None, *groups: Any) -> str | None:
    """The first rank's that has one. Each may see other files, and all or none must reload."""
    for group in groups:
        faults: list[str | None] = [None] * group.size()
        torch.distributed.all_gather_object(faults, fault, group)
        fault = next(filter(None, faults), None)
    return fault


def follow_the_first(fault: str | None, store: Any, reload: object) -> ReloadRefusal | None:
    """For ranks that hear of a reload at their own times, and would deadlock in a collective."""
    first = store.compare_set(f"mxfp4_moe/reload/{reload}", "", fault or _NO_FAULT).decode()
    if first != _NO_FAULT:
        return ReloadRefusal(first)
    return ReloadRefusal(fault, "other ranks have taken them") if fault else None


def _converts(new: Header, old: torch.dtype) -> bool:
    """Whether it means the same in `old`'s place. Narrow floats and integers need their scales."""
    if "F" in new.dtype and new.bits > 8 and old.itemsize > 1:
        return old.is_floating_point
    return (max(new.bits, 8), "F" in new.dtype) == (8 * old.itemsize, old.is_floating_point)


def _has_only_pickles(model: str) -> bool:
    suffixes = {file.suffix for file in Path(model).glob("*")}
    return ".safetensors" not in suffixes and not suffixes.isdisjoint(PICKLES)
