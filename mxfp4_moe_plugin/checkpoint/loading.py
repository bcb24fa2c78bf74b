"""Checked loading of one rank's share of a layer's routed experts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mxfp4_moe_plugin.checkpoint.tensors import plain_codes, plain_scales, refuse_missing
from mxfp4_moe_plugin.mxfp4 import BLOCK

PROJECTIONS = ("gate", "up", "down")


def padded_share(intermediate: int, ranks: int) -> int:
    """Each rank's intermediate size: whole blocks, since a block's weights share a scale."""
    return -(-intermediate // (ranks * BLOCK)) * BLOCK


class Part(NamedTuple):
    """One of a layer's stored tensors."""

    slot: int  # the expert's index on this rank
    projection: str  # one of PROJECTIONS
    is_scale: bool


@dataclass(frozen=True)
class StoredLayer:
    """How a checkpoint names, sizes and lays out a layer's routed experts."""

    prefix: str
    projection_names: Mapping[str, str]  # by the entries of PROJECTIONS
    hidden: int
    intermediate: int  # of all ranks together
    layout: str

    def __post_init__(self) -> None:
        if self.hidden % BLOCK or self.intermediate % BLOCK:
            raise ValueError(
                f"{self.prefix} cannot hold MXFP4: its sizes, {self.hidden} and "
                f"{self.intermediate}, must be multiples of {BLOCK}. Check config.json."
            )


class _Source(NamedTuple):
    """Where and how a checkpoint holds one expert."""

    prefix: str
    layout: str


class ExpertLoader:
    """Checks each tensor, copies this rank's share of it, and notices those that never come.

    `experts` gives the checkpoint's expert id for each local slot. Targets may be wider than the
    share; the padding is left alone, and must be zero. With a `shared_prefix`, the shared expert
    of that name fills the slot after the last routed one.
    """

    def __init__(
        self,
        stored: StoredLayer,
        experts: Mapping[int, int],
        rank: int = 0,
        ranks: int = 1,
        shared_prefix: str | None = None,
    ) -> None:
        self._stored = stored
        self._sources = {
            slot: _Source(f"{stored.prefix}.{id_}", stored.layout) for slot, id_ in experts.items()
        }
        if shared_prefix is not None:  # checkpoints shuffle only the routed experts
            self._sources[len(experts)] = _Source(shared_prefix, "plain")
        share = padded_share(stored.intermediate, ranks)
        self._start, self._stop = rank * share, (rank + 1) * share
        self._arrived: set[Part] = set()

    @property
    def has_begun(self) -> bool:
        return bool(self._arrived)

    def load(self, part: Part, tensor: torch.Tensor, target: torch.Tensor) -> None:
        """Write `tensor` into `target`, the field of `Weights` that holds `part`."""
        stored, name, layout = self._stored, self._name(part), self._sources[part.slot].layout
        read, per_byte = (plain_scales, BLOCK) if part.is_scale else (plain_codes, 2)
        if part.projection == "down":
            matrix = read(name, tensor, stored.hidden, stored.intermediate, layout)
            share = matrix[:, self._start // per_byte : self._stop // per_byte]
            first_row = 0
        else:
            matrix = read(name, tensor, stored.intermediate, stored.hidden, layout)
            share = matrix[self._start : self._stop]
            first_row = 0 if part.projection == "gate" else target.shape[1] // 2
        rows, columns = share.shape
        target[part.slot, first_row : first_row + rows, :columns].copy_(share)
        if not target.is_meta:  # engines rehearse a reload on meta tensors
            self._arrived.add(part)

    def finish(self) -> None:
        """Raise unless every tensor has arrived. Either way, the next load starts afresh."""
        arrived, self._arrived = self._arrived, set()
        parts = map(Part._make, itertools.product(self._sources, PROJECTIONS, (False, True)))
        refuse_missing([self._name(part) for part in parts if part not in arrived])

    def _name(self, part: Part) -> str:
        projection = self._stored.projection_names[part.projection]
        suffix = "weight_scale" if part.is_scale else "weight"
        return f"{self._sources[part.slot].prefix}.{projection}.{suffix}"
