"""Starts `vllm serve --quantization mxfp4_moe` on loopback, queries it, and always stops it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxfp4_moe_plugin.demo.agreement import GENERATED_TOKENS, Completion

_START_TIMEOUT_S, _REQUEST_TIMEOUT_S, _STOP_TIMEOUT_S = 900, 300, 15
_TAIL_LINES = 60
_SMALL_SERVER = (
    "--max-model-len=128",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=512",
    f"--kv-cache-memory-bytes={2**26}",
    "--gpu-memory-utilization=0.05",  # so that it starts on a GPU that others use
    "--no-enable-prefix-caching",
)
LOCAL_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback needs no proxy


class ServerError(RuntimeError):
    """The server did not start or did not answer. The message ends with its log."""


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def complete(self, prompts: Sequence[list[int]]) -> list[Completion]:
        """Continue the prompts in one request, so that they run as a batch."""
        body = {"prompt": prompts, "max_tokens": GENERATED_TOKENS, "ignore_eos": True, "seed": 0}
        body |= {"logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _HTTP.open(request, timeout=_REQUEST_TIMEOUT_S) as response:
                choices = json.load(response)["choices"]
        except OSError as error:
            raise self.error(f"a request failed ({error})") from None
        choices.sort(key=lambda choice: choice["index"])
        return [_completion(*pair) for pair in zip(prompts, choices, strict=True)]

    def plans(self) -> str:
        """What the plugin logged about its backend, precision and plans."""
        found = re.search(r"mxfp4_moe: (backend .*)", self._read_log())
        if not found:
            raise self.error("the server did not use the plugin")
        return found[1]

    def is_ready(self) -> bool:
        try:
            with _HTTP.open(f"{self.url}/health", timeout=5):
                return True
        except OSError:
            return False

    def error(self, problem: str) -> ServerError:
        lines = self._read_log().splitlines()
        # A worker's failure is followed by pages of tracebacks from the processes above it.
        causes = [
            line for line in lines[:-_TAIL_LINES] if re.search(r"\w(Error|Exception): ", line)
        ]
        excerpt = "\n".join([*causes[:5], *["..."] * bool(causes), *lines[-_TAIL_LINES:]])
        return ServerError(f"{problem}. From its log:\n{excerpt}")

    def _read_log(self) -> str:
        return self.log.read_text(errors="replace")


@contextmanager
def serve(
    model: Path, log: Path, flags: Sequence[str], environment: Mapping[str, str]
) -> Iterator[Server]:
    port = _free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--quantization=mxfp4_moe", "--host=127.0.0.1", f"--port={port}"]
    # We read the plans from the log, and send no key.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("VLLM_LOGGING_", "VLLM_CONFIGURE_LOGGING", "VLLM_API_KEY"))
    }
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *_SMALL_SERVER, *flags],
            env={**inherited, **LOCAL_ENVIRONMENT, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # one process group, which holds the workers too
        )
    try:
        server = Server(f"http://127.0.0.1:{port}", log)
        _wait_until_ready(server, process)
        yield server
    finally:
        _stop(process)


def _wait_until_ready(server: Server, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not server.is_ready():
        if process.poll() is not None:
            raise server.error(f"the server ended with status {process.returncode}")
        if time.monotonic() > deadline:
            raise server.error(f"the server was not ready after {_START_TIMEOUT_S} s")
        time.sleep(0.5)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
    finally:  # also on a second Ctrl-C
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _completion(prompt: list[int], choice: dict[str, Any]) -> Completion:
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    logprobs = [candidates[str(token)]["logprob"] for token, candidates in scored]
    return Completion(prompt, choice["token_ids"], logprobs + choice["logprobs"]["token_logprobs"])
