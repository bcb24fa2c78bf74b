import sys
from unittest import mock

import pytest

from mxfp4_moe_plugin.cli import main


def run(*arguments):
    """Runs the command in this process. Returns its status or its error message."""
    with (
        mock.patch.object(sys, "argv", ["mxfp4-moe", *map(str, arguments)]),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return stopped.value.code
