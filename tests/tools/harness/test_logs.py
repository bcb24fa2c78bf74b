import pytest

from mxfp4_moe_plugin.tools.harness import logs


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("INFO Using HUMMING backend for OCP_MX_Scheme.w_mxfp4_a_mxfp4", "HUMMING backend"),
        ("INFO Using 'MARLIN' Mxfp4 MoE backend.", "'MARLIN' Mxfp4 MoE backend"),
        (
            "INFO   moe       |  30 | MarlinExperts [w=mxfp4, a=none] | layers.[2-31]",
            "MarlinExperts",
        ),
        ("Preparing MXFP4 experts for Marlin backend (layer: mlp.experts)...", "Marlin backend"),
        ("INFO Using FLASH_ATTN_MLA attention backend", None),
    ],
)
def test_stocks_kernel_is_found_as_each_engine_names_it(tmp_path, line, backend):
    (log := tmp_path / "log").write_bytes(b"\xff\n" + line.encode())
    assert logs.stock_backend(log) == backend


def test_an_excerpt_keeps_a_cause_that_pages_of_traceback_follow(tmp_path):
    (log := tmp_path / "log").write_text("start\nValueError: the cause\n" + "frame\n" * 500)
    assert logs.excerpt(log).startswith("ValueError: the cause\n...\nframe")
