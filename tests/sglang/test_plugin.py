"""Registration, through the installed entry point."""

import sys
from unittest import mock

import pytest

from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import logged, parse, start
from tests.sglang.worker import in_sglang


def adapter_modules():
    return {name for name in sys.modules if name.startswith("mxfp4_moe_plugin.sglang.")}


@in_sglang
def test_registering_twice_adds_one_choice():
    from sglang.srt.arg_groups.choices import QUANTIZATION_CHOICES

    from mxfp4_moe_plugin.sglang.plugin import register

    parse("dummy")
    register()
    assert QUANTIZATION_CHOICES.count("mxfp4_moe") == 1


@in_sglang
def test_without_the_flag_nothing_changes_on_any_version(tmp_path):
    with mock.patch("sglang.__version__", "2.0.0"):
        config = start(Checkpoint().write_config(tmp_path), quantization=None)
    assert config.quantization == "quark"
    assert adapter_modules() == {"mxfp4_moe_plugin.sglang.plugin"}


@pytest.mark.parametrize("version", ["0.5.9", "1.01", "1.1.0"])
@in_sglang
def test_another_version_is_refused(tmp_path, version):
    message = f"supports SGLang 1.0, not {version}"
    with mock.patch("sglang.__version__", version), pytest.raises(ValueError, match=message):
        start(Checkpoint().write_config(tmp_path))


@in_sglang
def test_a_failed_registration_says_why():
    from sglang.srt.configs.model_config import ModelConfig

    del ModelConfig._verify_quantization
    with logged() as log, pytest.raises(SystemExit):
        parse("dummy")
    assert "--quantization mxfp4_moe is unavailable (AttributeError(" in log.text
    assert "_verify_quantization" in log.text and "supports SGLang 1.0" in log.text


@in_sglang
def test_rocms_list_lets_only_our_method_through(tmp_path):
    from sglang.srt.configs import model_config

    parse("dummy")
    folder = str(Checkpoint("bf16").write_config(tmp_path))
    with mock.patch.object(model_config, "is_hip", return_value=True):
        assert (
            model_config.ModelConfig(folder, quantization="mxfp4_moe").quantization == "mxfp4_moe"
        )
        with pytest.raises(ValueError, match="humming quantization is currently not supported in"):
            model_config.ModelConfig(folder, quantization="humming")
