import os
import subprocess
import sys

import pytest

from mxfp4_moe_plugin.demo.target import CPU_TRIAL
from tests.checkpoint.reading import models


def doctor(*arguments, **variables):
    command = [sys.executable, "-m", "mxfp4_moe_plugin.cli", "doctor", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_a_sound_model_beside_the_real_vllm_passes(tmp_path):
    done = doctor(models.write(tmp_path / "model", "quark"), **CPU_TRIAL.environment)
    assert done.returncode == 0, done.stdout + done.stderr
    headings = [line.split()[0] for line in done.stdout.splitlines() if line[:1].isalpha()]
    assert headings == ["Machine", "Engines", "Model", "Backends", "Memory", "No"]
    assert "  ok       vLLM 0.35" in done.stdout and "  ok       reference would run" in done.stdout


@pytest.mark.gpu
def test_a_hopper_gpu_passes(tmp_path):
    done = doctor(models.write(tmp_path / "model", "quark"))
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("(sm_90, ", "sees the plugin", "hopper would run", "the weights fit"):
        assert text in done.stdout
