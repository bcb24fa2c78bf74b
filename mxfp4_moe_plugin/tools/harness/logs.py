"""What a process's log says: why it failed, and which kernels serve its experts."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from mxfp4_moe_plugin.adapter.report import Record

_TAIL_LINES = 80  # vLLM's tracebacks are deep
_STOCK_BACKEND = (
    r"Using (\S+(?: \S+)? (?:MoE backend|backend(?= for \S*mxfp4)))"
    r"|  moe +\| +\d+ \| (\w+)"  # a row of vLLM's table of backends, since 0.36
    r"|MXFP4 experts for (.+) \(layer: "  # SGLang's
)


def excerpt(log: Path) -> str:
    lines = _text(log).splitlines()
    # A worker's failure is followed by pages of tracebacks from the processes above it.
    raised = (line for line in lines[:-_TAIL_LINES] if re.search(r"\w(Error|Exception): ", line))
    causes = [line for line in raised if " WARNING " not in line]
    return "\n".join([*causes[:5], *["..."] * bool(causes), *lines[-_TAIL_LINES:]])


def plugin_record(log: Path) -> "Record | None":
    """Of the first layer that the plugin serves."""
    from mxfp4_moe_plugin.adapter.report import RECORD_PREFIX, Record  # it loads torch

    found = re.search(RECORD_PREFIX + r"(\{.*\})", _text(log))
    return msgspec.json.decode(found[1], type=Record) if found else None


def stock_backend(log: Path) -> str | None:
    found = re.search(_STOCK_BACKEND, _text(log))
    return found[1] or found[2] or found[3] if found else None


def _text(log: Path) -> str:
    return log.read_text("utf-8", errors="replace")
