"""What every test shares: the `gpu` marker, a clean environment and one kernel cache."""

import os
import tempfile

import pytest

CACHE_VARIABLE = "MXFP4_MOE_CACHE_DIR"


def pytest_configure(config):
    """Runs before collection, so that fixtures of every scope and subprocesses see the result."""
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    for name in list(os.environ):
        if name.startswith("MXFP4_MOE_") and name != CACHE_VARIABLE:
            environment.delenv(name)
    # xdist workers start later and inherit the variable, so they share this folder.
    if not os.environ.get(CACHE_VARIABLE):
        cache = tempfile.TemporaryDirectory(prefix="mxfp4-moe-test-cache-")
        config.add_cleanup(cache.cleanup)
        environment.setenv(CACHE_VARIABLE, cache.name)


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and not has_hopper_gpu():
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason="needs a GPU of compute capability 9.0"))


def has_hopper_gpu():
    import torch

    # ROCm builds report gfx90a as 9.0 too.
    is_nvidia = torch.version.cuda is not None and torch.cuda.is_available()
    return is_nvidia and torch.cuda.get_device_capability() == (9, 0)
