"""The output folder. Files gather in a hidden folder within it, and config.json appears last."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from mxfp4_moe_plugin.checkpoint.reading.index import read_weight_map
from mxfp4_moe_plugin.checkpoint.reading.source import (
    CONFIG,
    INDEX,
    MAX_CONFIG_BYTES,
    SINGLE_FILE,
    Folder,
)
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.files import locked, read_bytes, replace_content
from mxfp4_moe_plugin.tools.convert.card import CARD, has_notices

WORK_FOLDER = ".mxfp4-moe-convert"
# What is left of an overwritten model could change how the new one loads. All else stays.
_MODEL_FILES = (
    *(CONFIG, INDEX, SINGLE_FILE, "model-*-of-*.safetensors"),
    *("generation_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("preprocessor_config.json", "processor_config.json", "tokenizer_config.json"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tiktoken.model", "tekken.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_LOADED_BY_ENGINES = tuple(f"[!.]*.{kind}" for kind in ("safetensors", "bin", "pt", "pth", "gguf"))
_TRAINERS_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_HARMLESS = {WORK_FOLDER, "lost+found"}  # a fresh volume has the latter


class Destination:
    """Use it inside `claimed`. The journal there lets a later run of the same `job` resume."""

    def __init__(self, path: Path, job: str) -> None:
        self.path = path
        self._work = path / WORK_FOLDER
        self.downloads = self._work / "downloads"
        self._staged = self._work / "files"
        self._journal: dict[str, Any] = {"job": job, "shards": {}, "is_publishing": False}

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Lock the folder. A run that ends with nothing to resume leaves no trace."""
        is_new = not self.path.exists()
        self._work.mkdir(0o700, parents=True, exist_ok=True)
        with locked(self._work / "lock", f"another conversion is writing to {self.path}"):
            try:
                self._resume(overwrite)
                yield
            except BaseException:
                if not (self._work / "journal").exists():
                    self._clean_up()
                    if is_new:
                        with suppress(OSError):
                            self.path.rmdir()
                raise
            self._clean_up()

    def old_files(self) -> list[Path]:
        """Of the model that is here now. The index comes last, since it tells of others."""
        paths = [path for pattern in _MODEL_FILES for path in self.path.glob(pattern)]
        with suppress(UsageError):  # our notices in a card speak of the old weights
            paths += [self.path / CARD] * has_notices(
                read_bytes(self.path / CARD, MAX_CONFIG_BYTES)
            )
        with suppress(UsageError):  # it has no index that can be read
            paths += (self.path / file for file in {*read_weight_map(Folder(self.path)).values()})
        inside = (
            path for path in paths if path.parent.resolve().is_relative_to(self.path.resolve())
        )
        return sorted({at for at in inside if not at.is_dir()}, key=lambda at: at.name == INDEX)

    def check_no_weights_remain(self, outputs: Collection[str]) -> None:
        """Nothing says whose they are, so they may be neither deleted nor left to be served."""
        found = {path for pattern in _LOADED_BY_ENGINES for path in self.path.glob(pattern)}
        found -= {
            at
            for at in found
            if at.name.startswith(_TRAINERS_STATE) and at.suffix != ".safetensors"
        }
        if others := sorted(
            at.name for at in found - {*self.old_files()} if at.name not in outputs
        ):
            raise UsageError(
                f"{self.path} holds other files of weights, which engines could load in place of "
                f"the new ones: {', '.join(others)}. Move or delete them, or choose another folder."
            )

    def record_of(self, file: str, version: str) -> Mapping[str, Any] | None:
        """What was noted when `file` was finished from this `version` of its inputs, if it was."""
        entry = self._journal["shards"].get(file)
        path = self._staged / file
        if self._journal["is_publishing"] and not path.exists():
            path = self.path / file
        is_whole = entry and path.exists() and path.stat().st_size == entry["size"]
        return entry["record"] if is_whole and entry["version"] == version else None

    @contextmanager
    def create(self, file: str, mode: int) -> Iterator[BinaryIO]:
        if self._journal["shards"].pop(file, None):
            self._save_journal()
        path = self._staging_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # only a new file gets the mode
        with open(path, "wb", opener=partial(os.open, mode=mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def note(self, file: str, version: str, record: Mapping[str, Any]) -> None:
        size = (self._staged / file).stat().st_size
        self._journal["shards"][file] = {"version": version, "size": size, "record": record}
        self._save_journal()

    def publish(self, files: Iterable[str]) -> None:
        """Move `files` into place. From its first step to its last, the folder has no config."""
        (self.path / CONFIG).unlink(missing_ok=True)
        if not self._journal["is_publishing"]:
            for old in self.old_files():
                old.unlink(missing_ok=True)
            self._journal["is_publishing"] = True
            self._save_journal()
        for file in sorted(files, key=lambda file: file == CONFIG):
            if (staged := self._staging_path(file)).exists():  # or an earlier run has moved it
                readers = staged.stat().st_mode & 0o044  # others may not list what they cannot read
                for folder in reversed(Path(file).parents):
                    (self.path / folder).mkdir(0o700 | readers | readers >> 2, exist_ok=True)
                staged.replace(self.path / file)

    def _staging_path(self, file: str) -> Path:
        """The config waits apart, so that the staged files are no model either."""
        return self._work / "pending" if file == CONFIG else self._staged / file

    def _resume(self, overwrite: bool) -> None:
        try:
            earlier = json.loads((self._work / "journal").read_bytes())
        except (FileNotFoundError, ValueError):
            earlier = None
        if earlier and earlier["job"] == self._journal["job"]:
            self._journal = earlier
        elif earlier and not overwrite:
            raise UsageError(
                f"{self.path} holds an unfinished conversion of {earlier['job']}. Run that again "
                "to finish it, or add --overwrite to discard it."
            )
        is_occupied = any(entry.name not in _HARMLESS for entry in self.path.iterdir())
        if is_occupied and not overwrite and not self._journal["is_publishing"]:
            raise UsageError(
                f"{self.path} is not empty. Choose another folder, or add --overwrite to replace "
                "the model in it."
            )
        if self._journal is not earlier:
            (self._work / "journal").unlink(missing_ok=True)
            for folder in (self._staged, self.downloads):
                shutil.rmtree(folder, ignore_errors=True)

    def _clean_up(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)  # NFS keeps a file that is still open

    def _save_journal(self) -> None:
        replace_content(self._work / "journal", json.dumps(self._journal).encode())
