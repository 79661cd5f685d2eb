"""Other projects' private APIs, each with the versions that it is known for."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from rotadj._workarounds import import_numba_cuda


@contextmanager
def pretend_device(capability: tuple[int, int]) -> Iterator[None]:
    """numba-cuda 0.30 asks the driver for a device whenever a kernel calls another function."""
    import_numba_cuda()
    device = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        yield
