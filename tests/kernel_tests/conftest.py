import pytest
import torch

from kernel_tests.cases import DEVICE, DTYPES
from vpntk_kernels import dispatch, tiles


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fresh buffers hold NaN, or all ones in every bit, so that an entry which no kernel writes is noticed."""

    def poisoned(allocate):
        def allocate_and_fill(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            return buffer.fill_(torch.nan if buffer.is_floating_point() else -1)

        return allocate_and_fill

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))


@pytest.fixture(params=["torch", "triton", "closed"])
def backend(request, monkeypatch):
    """Each way to run a sum. The closed forms run as they stand, since compiling one takes a CPU many seconds."""
    if request.param == "closed":
        monkeypatch.setattr(dispatch, "_compiled", lambda closed: closed)
        return dispatch.Choice("compiled")
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return DTYPES[request.param]


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Make the interpreter cut the work as an H100 would. Its own tiles are so large that one covers most tests."""
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(tiles, "interpreted", lambda tensor: False)
