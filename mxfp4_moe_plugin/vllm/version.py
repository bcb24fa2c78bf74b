"""The vLLM releases that the adapter is written for."""

import re

SUPPORTED = "0.35"


def check_vllm_version() -> None:
    from vllm import __version__

    if not re.match(rf"{re.escape(SUPPORTED)}(?!\d)", __version__):
        raise ValueError(
            f"this release of mxfp4-moe-plugin supports vLLM {SUPPORTED}, not {__version__}. "
            f"Install 'vllm=={SUPPORTED}.*', or a release of the plugin made for your vLLM."
        )
