"""Running tasks side by side, each in its own process.

Most of a measurement's time is imports and compilation, which can overlap, and a kernel that
crashes takes its whole CUDA context with it.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mxfp4_moe_plugin.tuning.worker import Failure, Turns

_POLL_SECONDS = 0.05
_LOG_LINES = 100  # vLLM's tracebacks are deep
_ENTRY = "import sys; from mxfp4_moe_plugin.tuning.worker import main; main(*sys.argv[1:])"


class Task(Protocol):
    """Work for one process. It and what it yields are pickled."""

    @property
    def gpu_bytes(self) -> int:
        """The most GPU memory that it may need."""

    def __call__(self, turns: Turns) -> Iterable[Any]: ...


@dataclass(frozen=True)
class Outcome:
    results: list[Any]  # all that the task yielded, even if it then failed
    failure: str | None
    log: str  # the end of its output


def run_side_by_side(
    tasks: Sequence[Task], *, jobs: int, gpu_bytes: int, timeout: int
) -> Generator[tuple[int, Outcome], None, None]:
    """Yield each task's index and outcome as it ends. Closing the generator ends the rest.

    At most `jobs` run at once, within `gpu_bytes`. A task that needs more than that runs alone.
    """
    waiting = list(range(len(tasks)))
    running: dict[int, _Process] = {}
    with tempfile.TemporaryDirectory(prefix="mxfp4-moe-") as folder:
        try:
            while waiting or running:
                for index in list(waiting):
                    needed = sum(tasks[other].gpu_bytes for other in (index, *running))
                    if not running or (len(running) < jobs and needed <= gpu_bytes):
                        waiting.remove(index)
                        running[index] = _Process(tasks[index], Path(folder, str(index)), timeout)
                time.sleep(_POLL_SECONDS)
                for index in [index for index, process in running.items() if process.has_ended()]:
                    yield index, running.pop(index).finish()
        finally:
            for process in running.values():
                process.stop()


class _Process:
    def __init__(self, task: Task, stem: Path, timeout: int) -> None:
        self._timeout = timeout
        self._results, self._log = stem.with_suffix(".results"), stem.with_suffix(".log")
        self._results.touch()
        task_file = stem.with_suffix(".task")
        task_file.write_bytes(pickle.dumps(task))
        arguments = map(str, (task_file, self._results, stem.with_name("gpu.lock"), timeout))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _ENTRY, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # so that its compilers can be ended with it
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def finish(self) -> Outcome:
        self.stop()
        results = []
        with self._results.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:  # to the end, or to a record that a crash cut short
                results.append(pickle.load(file))
        raised = results and isinstance(results[-1], Failure)
        failure = results.pop().reason if raised else self._abnormal_end()
        lines = self._log.read_text(errors="replace").splitlines()
        return Outcome(results, failure, "\n".join(lines[-_LOG_LINES:]))

    def _abnormal_end(self) -> str | None:
        status = self._process.returncode
        if status == -signal.SIGALRM:
            return f"timed out after {self._timeout} s"
        if status < 0:
            return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"its process exited with status {status}" if status else None
