"""Runs a test's body where SGLang is installed: in the overlay that `make install` fills.

pytest's own process never imports SGLang, so the helpers here import it inside their functions.
On the CPU, one process imports it and forks afresh for each rank of each test.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mxfp4_moe_plugin.tools.harness.launch import ONE_HOST
from tests.forking import forked_subprocesses
from tests.sglang.checkpoints import all_but_mlps

OVERLAY = Path(sys.prefix, "sglang-overlay")
_PATHS = [str(OVERLAY), str(Path(__file__).with_name("site"))]
_ON_THE_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the Rust one is built for one torch
    "SGLANG_NCCL_SO_PATH": os.devnull,  # if it loads NCCL, it takes every rank for a GPU
    "CUDA_VISIBLE_DEVICES": "-1",
    "OMP_NUM_THREADS": "1",
}
_PRELOADED = ("server_args", "model_loader", "models.registry", "model_executor.model_runner")
# SGLang would import all 300.
_MODELS = {"deepseek_v2", "deepseek_nextn", "qwen3", "qwen3_moe"}
_MODELS |= {"deepseek_v4", "gpt_oss", "kimi_k3", "minimax_m3", "mixtral"}
_MODELS |= {"bailing_moe_v3", "granitemoe", "mimo_v2"}


def environment(device="cpu"):
    paths = [*_PATHS, *filter(None, [os.environ.get("PYTHONPATH")])]
    models = {path.stem for path in OVERLAY.glob("sglang/srt/models/*.py")}
    return {
        **ONE_HOST,
        **(_ON_THE_CPU if device == "cpu" else {}),
        "PYTHONPATH": os.pathsep.join(paths),
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(models - _MODELS)),
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "127.0.0.1",
        "TORCHDYNAMO_DISABLE": "1",  # SGLang would compile its router for each shape
    }


def in_sglang(test=None, *, ranks=1):
    """Run `test` once for each rank. It runs on the GPU if its `device` argument says so."""
    if test is None:
        return functools.partial(in_sglang, ranks=ranks)

    @functools.wraps(test)
    def run(**arguments):
        call = (test.__module__, test.__name__, arguments)
        with tempfile.TemporaryDirectory() as meeting_place:
            if arguments.get("device", "cpu") == "cpu":
                failure = _cpu_worker().submit(_fork_ranks, call, ranks, meeting_place).result()
            else:  # CUDA does not survive a fork
                with _start_worker("cuda") as worker:
                    failure = worker.submit(_run_rank, call, 0, meeting_place).result()
        if failure:
            pytest.fail(failure, pytrace=False)

    return pytest.mark.slow(pytest.mark.xdist_group("sglang")(run))


@contextmanager
def forked_servers():
    """In a test's body: a server and its own processes start with this one's imports."""
    multiprocessing.set_start_method("fork", force=True)
    # Or SGLang's loader threads would race to make torch's thread pool anew.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    with forked_subprocesses(), mock.patch("multiprocessing.set_start_method"):
        yield


def stop_worker():
    if _cpu_worker.cache_info().currsize:
        _cpu_worker().shutdown()
        _cpu_worker.cache_clear()


@functools.cache
def _cpu_worker():
    return _start_worker("cpu")


def _start_worker(device):
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment(device)):
        worker.submit(_preload, device).result()
    return worker


def _preload(device):
    sys.path[:0] = _PATHS  # multiprocessing has replaced the path with pytest's
    gc.disable()
    try:
        for name in _PRELOADED:
            importlib.import_module(f"sglang.srt.{name}")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error}: `make install` puts SGLang in {OVERLAY}") from error
    if device == "cpu":  # or each forked test would do these anew
        importlib.import_module("mcp")  # for the servers
        all_but_mlps()
        _narrow_the_hooks_search()
    gc.freeze()
    gc.enable()


def _narrow_the_hooks_search():
    """For each hook, SGLang searches every module for imports of the function that it wraps.

    After a fork that copies most of the heap. Only its modules and ours for it can have any.
    """
    from sglang.srt.plugins import hook_registry

    propagate = hook_registry._propagate_patch

    def propagate_nearby(*arguments):
        modules = {name: module for name, module in sys.modules.copy().items() if "sglang" in name}
        with mock.patch.object(hook_registry, "sys", SimpleNamespace(modules=modules)):
            return propagate(*arguments)

    hook_registry._propagate_patch = propagate_nearby


def _fork_ranks(call, ranks, meeting_place):
    """The first failure. The other ranks are then stopped, since they would wait for ever."""
    importlib.import_module(call[0])
    context, running = multiprocessing.get_context("fork"), {}
    for rank in range(ranks):
        ours, theirs = context.Pipe(duplex=False)
        running[ours] = context.Process(target=_report, args=(theirs, call, rank, meeting_place))
        running[ours].start()
        theirs.close()
    try:
        waiting = set(running)
        while waiting:
            for pipe in wait(waiting):
                waiting.remove(pipe)
                if failure := pipe.recv():
                    return failure
        return None
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _report(pipe, *arguments):
    pipe.send(_run_rank(*arguments))


def _run_rank(call, rank, meeting_place):
    """The traceback if the test fails, as text: not every exception can be pickled."""
    module, name, arguments = call
    os.environ.update(TEST_RANK=str(rank), TEST_MEETING_PLACE=meeting_place)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except (Exception, SystemExit, pytest.fail.Exception):
        return traceback.format_exc()
    finally:
        sys.stdout.flush()
    return None
