"""Imports a checkout of ROCm/aiter on a machine with no ROCm. It changes this process for good.

`python -m tests.backends.aiter.checkout FOLDER` renews the model's snapshot from one.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from enum import IntEnum
from pathlib import Path
from types import ModuleType, SimpleNamespace

from mxfp4_moe_plugin.backends.aiter.library import FUNCTIONS, Library, signature_of

SNAPSHOT_PATH = Path(__file__).parent / "model/snapshot.json"


def pretend_gfx950():
    """Triton then compiles for it."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("hip", "gfx950", 64),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_benchmarker=lambda: None,
        )
    )


def import_aiter(checkout, scratch):
    """Its tuned table is `scratch/tuned.csv`, read at the first call of `fused_moe`."""
    for tool, output in (("rocminfo", "  Name: gfx950"), ("hipconfig", "7.2.0")):
        (scratch / tool).write_text(f"#!/bin/sh\necho '{output}'\n")
        (scratch / tool).chmod(0o755)
    os.environ.update(
        PATH=f"{scratch}{os.pathsep}{os.environ['PATH']}",
        GPU_ARCHS="gfx950",
        FLYDSL_GPU_ARCH="gfx950",
        CU_NUM="256",
        AITER_JIT_DIR=str(scratch),
        AITER_CONFIG_FMOE=str(scratch / "tuned.csv"),
    )
    core = ModuleType("module_aiter_core")  # the one compiled module that importing needs
    core.__file__ = str(scratch / "module_aiter_core.so")
    for name, members in enums(checkout).items():
        enum = IntEnum(name, members)
        enum.__str__ = lambda member: f"{type(member).__name__}.{member.name}"
        enum.__doc__ = "Members:"
        setattr(core, name, enum)
    sys.modules[core.__name__] = core
    sys.path.insert(0, str(checkout))
    pretend_gfx950()
    importlib.import_module("aiter.fused_moe")


def enums(checkout):
    header = (checkout / "csrc/include/aiter_enum.h").read_text()
    found = {}
    for name, body in re.findall(r"enum class (\w+) : int\s*{(.*?)}", header, re.S):
        found[name], value = {}, -1
        for member, given in re.findall(r"(\w+)(?:\s*=\s*(-?\d+))?,", body):
            found[name][member] = value = int(given) if given else value + 1
    return found


def take_snapshot(checkout):
    """Call it after `import_aiter`."""
    library, registry = Library(), sys.modules["aiter.ops.flydsl.moe_kernels"]
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    return {
        "commit": commit.strip(),
        "enums": {name: enums(checkout)[name] for name in ("ActivationType", "QuantType")},
        "functions": {
            name: {"module": module, **parameters(signature_of(name, getattr(library, name)))}
            for name, (module, _) in FUNCTIONS.items()
        },
        "ck": sorted(library.ck_kernels),
        "flydsl": [
            as_table(kernels("fp4", "fp4", "bf16"))
            for kernels in (registry.get_flydsl_stage1_kernels, registry.get_flydsl_stage2_kernels)
        ],
    }


def parameters(signature):
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    required = [name for name, value in defaults.items() if value is inspect.Parameter.empty]
    optional = {name: value for name, value in defaults.items() if name not in required}
    return {"required": required, "defaults": json.loads(json.dumps(optional))}


def as_table(kernels):
    kernels = {name: params for name, params in kernels.items() if "_kb" not in name}
    keys = dict.fromkeys(key for params in kernels.values() for key in params)
    first = next(iter(kernels.values()))
    columns = [key for key in keys if len({params.get(key) for params in kernels.values()}) > 1]
    return {
        "common": {key: first[key] for key in keys if key not in columns},
        "columns": columns,
        "kernels": {name: [params.get(key) for key in columns] for name, params in kernels.items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        import_aiter(Path(sys.argv[1]), Path(folder))
        text = json.dumps(take_snapshot(Path(sys.argv[1])), indent=1)
    # Each innermost list or object on one line.
    text = re.sub(r"[\[{][^\[\]{}]*[\]}]", lambda part: json.dumps(json.loads(part[0])), text)
    SNAPSHOT_PATH.write_text(text + "\n")
