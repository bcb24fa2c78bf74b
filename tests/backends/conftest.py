import os
from dataclasses import replace

import pytest


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its whole language at every call. Once a launch is enough."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        uses = "core" in function.__globals__, "tl" in function.__globals__
        if uses not in patched:
            patched.add(uses)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        # It tests each integer result for overflow, and outside debug mode drops the answer.
        builder = interpreter.interpreter_builder
        options = replace(builder.options, sanitize_overflow=builder.options.debug)
        monkeypatch.setattr(builder, "options", options)
        yield
