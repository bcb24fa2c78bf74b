"""Runs a test's body in a long-lived child process.

vLLM picks its platform once per process and its engines change global state, so pytest's own
process never imports it. That is why the helpers here import it inside their functions.
"""

import functools
import importlib
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest

from mxfp4_moe_plugin.demo.server import LOCAL_ENVIRONMENT
from mxfp4_moe_plugin.demo.target import CPU_TRIAL, GPU_WITH_GRAPHS

_ENVIRONMENTS = {"cpu": CPU_TRIAL.environment, "gpu": GPU_WITH_GRAPHS.environment}
_workers = {}


def on_cpu(test):
    return _in_worker("cpu", test)


def on_gpu(test):
    return pytest.mark.gpu(_in_worker("gpu", test))


def stop_workers():
    while _workers:
        _, (pool, pid) = _workers.popitem()
        os.kill(pid, signal.SIGKILL)  # an ordinary exit can hang in NCCL
        pool.shutdown()


def _in_worker(platform, test):
    @functools.wraps(test)
    def run(**arguments):
        if platform not in _workers:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.dict(os.environ, {**LOCAL_ENVIRONMENT, **_ENVIRONMENTS[platform]}):
                _workers[platform] = pool, pool.submit(os.getpid).result()
        pool, _ = _workers[platform]
        try:
            failure = pool.submit(_call, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            del _workers[platform]
            raise
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


def _call(module, name, arguments):
    """The traceback if the test fails, as text: not every exception can be pickled."""
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None
