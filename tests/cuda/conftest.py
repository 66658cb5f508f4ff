"""The tests that need a GPU. Those that take `accelerator` also run on the CPU, so that they cannot rot."""

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def accelerator(request):
    return request.param


@pytest.fixture
def device(accelerator):
    return torch.device("cuda", 0) if accelerator == "gpu" else torch.device("cpu")
