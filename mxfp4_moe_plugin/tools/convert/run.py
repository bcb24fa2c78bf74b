"""A conversion from start to finish."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from rich.filesize import decimal

from mxfp4_moe_plugin.checkpoint.reading.source import MAX_CONFIG_BYTES, Source
from mxfp4_moe_plugin.checkpoint.requantize import ErrorMeter, total_and_worst
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.files import read_bytes
from mxfp4_moe_plugin.tools.convert.card import CARD
from mxfp4_moe_plugin.tools.convert.checks import check_apart, check_space
from mxfp4_moe_plugin.tools.convert.destination import Destination
from mxfp4_moe_plugin.tools.convert.extras import output_mode
from mxfp4_moe_plugin.tools.convert.plan import Plan, Shard
from mxfp4_moe_plugin.tools.convert.progress import Watcher
from mxfp4_moe_plugin.tools.convert.steps import Workbench
from mxfp4_moe_plugin.tools.convert.tensor_files import MappedFile, write_safetensors

_FILES_SHOWN = 50


def convert(
    source: Source,
    folder: Path,
    *,
    layout: str = "plain",
    keep: Sequence[str] = (),
    overwrite: bool = False,
    device: torch.device | None = None,
    watcher: Watcher | None = None,
) -> dict[str, ErrorMeter]:
    """Write `source` to `folder`. Returns the error of each layer that had to be quantised."""
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    plan = Plan.of(source, layout, keep)
    destination = Destination(folder, f"{source.identity} to the {layout} layout")
    try:
        check_apart(source, folder, plan, destination.old_files())
        with destination.claimed(overwrite):
            destination.check_no_weights_remain({*plan.copied, *(at.file for at in plan.shards)})
            return _Conversion(source, destination, plan, device, watcher or Watcher()).run()
    except OSError as error:
        raise UsageError(f"{error}. Once that is mended, the same command resumes.") from None
    except torch.OutOfMemoryError:
        raise UsageError(
            "the GPU's memory is full. Free some, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU; "
            "the same command resumes."
        ) from None


def describe_errors(errors: dict[str, ErrorMeter]) -> str:
    if not errors:
        return "The experts were MXFP4 already, so no value changed."
    total, worst = total_and_worst(errors)
    return (
        f"Quantisation error (relative L2) of the routed experts: {total.relative:.2%} in all, "
        f"and at most {errors[worst].relative:.2%}, in {worst}."
    )


class _Conversion:
    def __init__(
        self,
        source: Source,
        destination: Destination,
        plan: Plan,
        device: torch.device,
        watcher: Watcher,
    ) -> None:
        self._source, self._destination, self._plan = source, destination, plan
        self._device, self._watcher = device, watcher
        self._versions = {shard.file: _version(source, shard) for shard in plan.shards}
        self._pending = [
            shard
            for shard in plan.shards
            if destination.record_of(shard.file, self._versions[shard.file]) is None
        ]
        self._done, self._work = 0, sum(shard.work for shard in self._pending) or 1

    def run(self) -> dict[str, ErrorMeter]:
        source, destination, plan = self._source, self._destination, self._plan
        self._discard_downloads(keep=self._pending[0].source_files if self._pending else [])
        check_space(source, destination.path, self._pending, plan.copied)
        count, done = len(plan.shards), len(plan.shards) - len(self._pending)
        resumed = f", resuming after {done} of {count} shards" if done else ""
        self._watcher.say(f"Converting {source.name} on the {self._place()}{resumed}")
        self._watcher.say(f"{decimal(sum(shard.nbytes for shard in self._pending))} to write")
        if plan.copied:
            self._watcher.say(f"Copying: {_some(plan.copied)}")
        if plan.left_out:
            self._watcher.say(f"Leaving out: {_some(plan.left_out)}")

        self._advance(0)
        self._write_small_files()  # first, so that a fault in them shows at once
        for number, shard in enumerate(self._pending, done + 1):
            self._discard_downloads(keep=shard.source_files)
            self._write_shard(shard)
            self._watcher.say(f"[{number}/{count}] {shard.file}")

        errors: dict[str, ErrorMeter] = defaultdict(ErrorMeter)
        for file, version in self._versions.items():
            for layer, sums in (destination.record_of(file, version) or {}).items():
                errors[layer].add(ErrorMeter(*sums))
        destination.publish([*self._versions, *plan.copied, *plan.documents])
        return dict(errors)

    def _place(self) -> str:
        return "CPU" if self._device.type == "cpu" else torch.cuda.get_device_name(self._device)

    def _write_small_files(self) -> None:
        for file in self._plan.copied:
            path = self._source.fetch(file, self._destination.downloads)
            with path.open("rb") as original, self._create(file, [file]) as stream:
                if file.casefold() == CARD.casefold():
                    stream.write(self._plan.notices(read_bytes(path, MAX_CONFIG_BYTES)))
                else:
                    shutil.copyfileobj(original, stream)
        for file, document in self._plan.documents.items():
            with self._create(file, [file]) as stream:
                stream.write(f"{json.dumps(document, indent=2)}\n".encode())

    def _create(self, file: str, inputs: list[str]) -> AbstractContextManager[BinaryIO]:
        return self._destination.create(file, output_mode(self._source, inputs))

    def _fetch(self, file: str) -> Path:
        if path := self._source.local_path(file):
            return path
        self._watcher.say(task := f"Fetching {file}")
        self._watcher.advance(task, 0)
        advance = partial(self._watcher.advance, task)
        path = self._source.fetch(file, self._destination.downloads, advance)
        advance(1)
        return path

    def _write_shard(self, shard: Shard) -> None:
        opened = {file: MappedFile(self._fetch(file)) for file in shard.source_files}
        if any(name not in opened[file].table.headers for name, file in shard.sources.items()):
            raise UsageError(f"{shard.file} changed while it was being converted; run this again")
        bench = Workbench({name: opened[at] for name, at in shard.sources.items()}, self._device)
        metadata = {"format": "pt"} | opened[shard.file].table.metadata
        with self._create(shard.file, shard.source_files) as stream:
            write_safetensors(stream, shard.outputs, self._tensors(shard, bench), metadata)
        record = {layer: astuple(meter) for layer, meter in bench.errors.items()}
        self._destination.note(shard.file, self._versions[shard.file], record)

    def _tensors(self, shard: Shard, bench: Workbench) -> Iterator[torch.Tensor]:
        for step in shard.steps:
            for tensor in step.run(bench):
                yield tensor
                self._advance(step.cost * tensor.nbytes)

    def _advance(self, work: int) -> None:
        self._done += work
        self._watcher.advance("Converting", self._done / self._work)

    def _discard_downloads(self, keep: list[str]) -> None:
        """Only the shards in use take up disk space, however large the source."""
        for file in self._source.files:
            if file not in keep:
                (self._destination.downloads / file).unlink(missing_ok=True)


def _version(source: Source, shard: Shard) -> str:
    """Changes with all that decides the shard's bytes."""
    recipes = sorted({step.recipe for step in shard.steps})
    inputs = [recipes, shard.outputs, [source.version(file) for file in shard.source_files]]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _some(files: list[str]) -> str:
    others = len(files) - _FILES_SHOWN
    return ", ".join(files[:_FILES_SHOWN]) + (f" and {others} more" if others > 0 else "")
