"""Vectors made by AITER's own functions. README.md says what each file holds."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file


def load(name):
    return load_file(_path(name))


def metadata(name):
    with safe_open(_path(name), "pt") as file:
        return file.metadata()


def _path(name):
    return Path(__file__).with_name(f"{name}.safetensors")
