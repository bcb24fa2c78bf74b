import pytest


@pytest.fixture(scope="module", params=["bf16", "fp8"])
def precision(request):
    return request.param
