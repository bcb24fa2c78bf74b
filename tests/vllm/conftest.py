import pytest

from tests.vllm.worker import stop_workers


@pytest.fixture(scope="package", autouse=True)
def _stop_workers():
    yield
    stop_workers()
