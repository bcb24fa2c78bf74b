"""Which of the source's other files go along. People upload the output, so nothing private may."""

import fnmatch
import glob
import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from mxfp4_moe_plugin.checkpoint.reading.source import CONFIG, MAX_CONFIG_BYTES, Folder, Source

# By their names in lower case.
_NEEDED = (
    *("*config*.json", "modules.json", "*.py"),
    *("tokenizer*", "*_tokens*.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("tekken.json", "chat_template*", "*.jinja"),
    *("readme*", "*license*", "*licence*", "notice*", "copying*", "*policy*.md", "third_party*"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp"),  # which the model card shows
)
# Libraries open these by name. Any other config is read only by the model's own code.
_USUAL_CONFIG = re.compile(
    r"((generation|tokenizer|(video_pre|pre)?processor|hf_quant|quantiz\w+|sentence_bert)_)?config"
    r"|config_sentence_transformers|configuration"
)
_OF_AN_INNER_MODEL = ("*.safetensors", "*.safetensors.index.json")  # such as a draft
# The whole model once more, in its makers' format or from a step of training; logs; packages.
_OTHER_FOLDERS = re.compile(r"original/|(.*/)?(checkpoint-\d+|wandb|site-packages)/")
_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{2}/)?([0-9a-f]{40}|[0-9a-f]{64})")


def sort_extras(source: Source, rewritten: Collection[str]) -> tuple[list[str], list[str]]:
    """The files to copy; and what is left out, each with the reason if its name does not tell."""
    entries = source.entries if isinstance(source, Folder) else source.files
    copied: list[str] = []
    left_out: list[str] = []
    for entry in (entry for entry in entries if entry not in rewritten):
        if isinstance(source, Folder) and (fault := _link_fault(source, entry, rewritten)):
            left_out.append(f"{entry} ({fault})")
        else:
            (copied if entry in source.files and _is_needed(entry) else left_out).append(entry)
    unused = _unused(source, copied)
    return [file for file in copied if file not in unused], sorted([*left_out, *unused])


def output_mode(source: Source, files: Iterable[str]) -> int:
    """For what is made from `files`: no more open than any of them, or than their folders."""
    mode = 0o666
    for file in files:
        if (path := source.local_path(file)) and path.exists():
            mode &= path.stat().st_mode
            for folder in path.parents[: 1 + file.count("/")]:
                mode &= folder.stat().st_mode | stat.S_IRWXU
    return mode


def _is_needed(file: str) -> bool:
    path = PurePosixPath(file.lower())
    if any(part.startswith(".") for part in path.parts) or _OTHER_FOLDERS.match(str(path)):
        return False
    patterns = _NEEDED + _OF_AN_INNER_MODEL * (len(path.parts) > 1)
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in patterns)


def _unused(source: Source, files: Collection[str]) -> set[str]:
    """Those of `files` that no chain of configs and code leads to from config.json."""
    waiting = {file: _names_that_lead_to(file, files) for file in files}
    words, reached = set[str](), [CONFIG]
    while reached:
        for file in reached:
            waiting.pop(file, None)
            if fnmatch.fnmatch(file, "*config*.json") or file.endswith((".py", "modules.json")):
                text = source.read(file, 0, MAX_CONFIG_BYTES).decode(errors="replace")
                words.update(re.findall(r"[\w-]+", text))
        reached = [file for file, names in waiting.items() if names <= words]
    return set(waiting)


def _names_that_lead_to(file: str, files: Collection[str]) -> set[str]:
    path, names = PurePosixPath(file), set()
    is_config, is_code = path.match("*config*.json"), path.suffix == ".py"
    if (is_code and path.stem != "__init__") or (
        is_config and not _USUAL_CONFIG.fullmatch(path.stem)
    ):
        names.add(path.stem)
    if path.parent.name and (is_config or is_code or ".safetensors" in path.suffixes):
        weights = fnmatch.filter(files, f"{glob.escape(str(path.parent))}/*.safetensors")
        if not (weights and str(path.with_name(CONFIG)) in files):  # an inner model needs no name
            names.add(path.parent.name)
    return names


def _link_fault(source: Folder, file: str, rewritten: Collection[str]) -> str | None:
    """A link may lead to a needed file of the source, to the hub's cache, or beside the weights."""
    if not (link := source.local_path(file)).is_symlink():
        return None
    if not os.path.isfile(link):
        return "a linked folder" if os.path.isdir(link) else "a dangling link"
    target = link.resolve()
    roots = [root for root in map(Path.resolve, source.paths) if target.is_relative_to(root)]
    homes = (source.local_path(each).resolve().parent for each in rewritten if each in source.files)
    is_the_models = (
        _HUB_BLOB.fullmatch(target.as_posix())
        or any(_is_needed(target.relative_to(root).as_posix()) for root in roots)
        or any(target == home / file for home in homes)
    )
    return None if is_the_models else "a link to a file that is not the model's"
