"""These tests run on the virtual GPU, which takes over a process. So they get their own pytest."""

import pytest

import rotadj_emulator
from rotadj_emulator import _hosting

if reason := rotadj_emulator.why_unavailable():
    pytest.exit(f"tests/emulated is skipped, since {reason}", 0)
if reason := rotadj_emulator.why_unavailable(*_hosting.LIBRARIES):
    pytest.exit(f"tests/emulated cannot run, since {reason}", 1)
rotadj_emulator.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """In a user's suite a refusal is a skip. Here it means that something has stopped working."""
    try:
        return (yield)
    except Exception as error:
        if refusal := rotadj_emulator.refusal_behind(error):
            raise AssertionError(f"the test was refused: {refusal}") from None
        raise


@pytest.fixture(autouse=True)
def seen():
    """A test fails on any finding that it has not taken."""
    with rotadj_emulator.watching() as seen:
        yield seen
    _hosting.active().streams.fault = None
    assert (list(map(str, seen.take())), rotadj_emulator.why_left_out()) == ([], None)


@pytest.fixture
def gpu():
    return _hosting.active()


@pytest.fixture
def operations(gpu):
    """Call a function, and return what it queued on the streams."""

    def record(function):
        gpu.streams.log.clear()
        function()
        return list(gpu.streams.log)

    return record
