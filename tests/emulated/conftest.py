"""These tests run on the virtual GPU, which takes over a process. So they get their own pytest."""

import pytest

from rotadj_harness._virtual_gpu import hosting

if reason := hosting.why_not_hosted(*hosting.LIBRARIES):
    pytest.exit(f"tests/emulated is skipped, since {reason}", 0)
GPU = hosting.install()


@pytest.fixture(autouse=True)
def gpu():
    """A test fails on any finding that it has not taken."""
    yield GPU
    assert list(map(str, GPU.take_findings())) == []


@pytest.fixture
def operations(gpu):
    """Call a function, and return what it queued on the streams."""

    def record(function):
        gpu.streams.log.clear()
        function()
        return list(gpu.streams.log)

    return record
