"""Runs a test's body in a child process.

vLLM picks its platform once per process and its engines change global state, so pytest's own
process never imports it. That is why the helpers here import it inside their functions.
On the CPU, every child is forked from one server that has imported vLLM and run nothing.
"""

import functools
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

from mxfp4_moe_plugin.tools.demo.server import LOCAL_ENVIRONMENT
from mxfp4_moe_plugin.tools.demo.target import CPU_TRIAL, GPU_DEFAULT_MODE
from tests.forking import forked_subprocesses

_ENVIRONMENTS = {
    "cpu": {**CPU_TRIAL.environment, "VLLM_WORKER_MULTIPROC_METHOD": "fork"},
    "gpu": {
        **GPU_DEFAULT_MODE.environment,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # tests look inside the model
        # These would compile vLLM's FP8 layers on first use, with nvcc.
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    },
}
_workers = {}


def on_cpu(test):
    """In a process that such tests share, with its engines inside it."""
    return pytest.mark.slow(pytest.mark.xdist_group("vllm")(_in_worker("cpu", test)))


def on_gpu(test):
    return pytest.mark.gpu(_in_worker("gpu", test))


def on_fresh_cpu(test):
    """In a process of its own, from which servers and ranks are forked with their imports done."""
    return pytest.mark.slow(pytest.mark.xdist_group("vllm-servers")(_in_new_worker("cpu", test)))


def on_fresh_gpu(test):
    """For whole engines: captured graphs and memory pools outlive them."""
    return pytest.mark.gpu(_in_new_worker("gpu", test))


def stop_workers():
    while _workers:
        _workers.popitem()[1].stop()


class _Worker:
    def __init__(self, platform):
        context = multiprocessing.get_context("forkserver" if platform == "cpu" else "spawn")
        context.set_forkserver_preload(["tests.vllm.preload"])
        # The fork server does not get our `sys.path`.
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**LOCAL_ENVIRONMENT, **_ENVIRONMENTS[platform]}
        self._pool = ProcessPoolExecutor(1, context)
        with mock.patch.dict(os.environ, environment, PYTHONPATH=os.pathsep.join(paths)):
            self._pid = self._pool.submit(os.getpid).result()

    def run(self, test, arguments, fork_subprocesses=False):
        call = (test.__module__, test.__name__, arguments, fork_subprocesses)
        if failure := self._pool.submit(_call, *call).result():
            pytest.fail(failure, pytrace=False)

    def freeze_survivors(self):
        self._pool.submit(_freeze_survivors).result()

    def stop(self):
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)  # an ordinary exit can hang in NCCL
        self._pool.shutdown()


def _in_worker(platform, test):
    @functools.wraps(test)
    def run(**arguments):
        if platform not in _workers:
            _workers[platform] = _Worker(platform)
        try:
            _workers[platform].run(test, arguments)
            if platform == "cpu":
                _workers[platform].freeze_survivors()
        except BrokenProcessPool:
            del _workers[platform]
            raise

    return run


def _in_new_worker(platform, test):
    @functools.wraps(test)
    def run(**arguments):
        worker = _Worker(platform)
        try:
            worker.run(test, arguments, fork_subprocesses=platform == "cpu")
        finally:
            worker.stop()

    return run


def _freeze_survivors():
    importlib.import_module("tests.vllm.preload").freeze_survivors()


@contextmanager
def _forking():
    """Each server and rank would trace vLLM's small compiled functions, to run them eagerly."""
    with forked_subprocesses(), torch.compiler.set_stance("force_eager"):
        yield


def _call(module, name, arguments, fork_subprocesses):
    """The traceback if the test fails, as text: not every exception can be pickled."""
    try:
        with _forking() if fork_subprocesses else nullcontext():
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    finally:
        sys.stdout.flush()
    return None
