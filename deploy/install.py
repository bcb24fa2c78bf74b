"""Adds the plugin to an engine's image, and changes no package that the image already has.

A plain `pip install .` also resolves torch's own requirements. Engine images override some of
those on purpose, and pip would put them back, or replace a ROCm torch with a CUDA one.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
REMEDY = "set BASE_IMAGE to a supported image of vLLM or SGLang (see docs/deployment.md)"


def installed_versions() -> dict[str, str]:
    names = filter(None, (found.metadata["Name"] for found in metadata.distributions()))
    return {canonicalize_name(name): metadata.version(name) for name in names}


def missing_requirements(installed: dict[str, str]) -> list[str]:
    missing = []
    for requirement in map(Requirement, PROJECT["dependencies"]):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        name = canonicalize_name(requirement.name)
        version = installed.get(name)
        if version is None and name != "torch":  # only the image has the torch for its GPU
            missing.append(str(requirement))
        elif version is None or not requirement.specifier.contains(version, prereleases=True):
            sys.exit(
                f"The plugin needs {requirement}, but the image has {version or 'none'}; {REMEDY}"
            )
    return missing


def pip_install(*arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments]
    # The image's Python may be the system's, which pip guards. Older pips lack the flag for this.
    if subprocess.run(pip, env=os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}).returncode:
        sys.exit("pip failed, for the reason above")


def main() -> None:
    installed = installed_versions()
    if missing := missing_requirements(installed):
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
            pins.writelines(f"{name}==={version}\n" for name, version in installed.items())
            pins.flush()
            pip_install("--constraint", pins.name, *missing)
    pip_install("--no-deps", str(CHECKOUT))


if __name__ == "__main__":
    main()
