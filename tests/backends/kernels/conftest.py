import pytest
import torch

from tests.backends.kernels.harness import Kernels

KERNELS = [
    *(pytest.param(Kernels("hopper", name), marks=pytest.mark.gpu) for name in ("bf16", "fp8")),
    *(
        pytest.param(Kernels("triton", name), marks=pytest.mark.triton)
        for name in ("bf16", "mxfp4")
    ),
]


@pytest.fixture(scope="module", params=KERNELS, ids="-".join)
def kernels(request):
    return request.param


@pytest.fixture(autouse=True)
def _return_memory():
    """Other pytest-xdist workers share the GPU."""
    yield
    torch.cuda.empty_cache()
