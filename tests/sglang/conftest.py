import pytest

from tests.sglang.worker import stop_worker


@pytest.fixture(scope="package", autouse=True)
def _stop_worker():
    yield
    stop_worker()
