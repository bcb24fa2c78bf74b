import pytest

from tests.vllm.worker import stop_workers


@pytest.fixture(scope="session", autouse=True)
def _stop_workers():
    yield
    stop_workers()
