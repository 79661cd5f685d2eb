import atexit
import gc
import os
import subprocess
import sys
import textwrap
import tracemalloc

import hypothesis
import numpy as np
import pytest

from rotadj._backends import registry as _registry
from rotadj_harness._cli import main

# Where CuPy is installed, PyLops would import CUDA libraries that a machine with no GPU lacks.
os.environ["CUPY_PYLOPS"] = "0"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """The collector would go through all of torch, JAX and the tests again and again."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or nanobind would report what it holds as leaks.


@pytest.fixture
def noise():
    random = np.random.default_rng(7)

    def make(*shape, dtype="float64"):
        real, imaginary = random.normal(size=(2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    return make


@pytest.fixture(params=["numba-cpu", "numba-cpu-atomic", "torch", "reference"])
def backend(request):
    return request.param


@pytest.fixture
def peak_bytes():
    """The most memory that the second call of a function takes. The first may compile."""

    def measure(function):
        function()
        tracemalloc.start()
        function()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    return measure


@pytest.fixture
def registry(monkeypatch):
    """What a test registers is forgotten after it."""
    monkeypatch.setattr(_registry, "_loaders", dict(_registry._loaders))
    monkeypatch.setattr(_registry, "_ready", dict(_registry._ready))


@pytest.fixture
def python(tmp_path):
    """Run code, or a script, in a new interpreter, and return what it prints."""

    def run(code, *arguments, status=0, **environment):
        script = code
        if isinstance(code, str):
            script = tmp_path / "script.py"
            script.write_text(textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, script, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + (done.stderr if status else "")

    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder, and return its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def kernel_file(tmp_path):
    """Write a backend that is the plain NumPy kernel but for `body`."""

    def write(name, body="pass"):
        path = tmp_path / f"{''.join(filter(str.isalnum, name))}_kernel.py"
        path.write_text(
            "import os, time\nimport numpy as np\nimport rotadj.extend\n"
            "from rotadj_harness._rotation.planted.plain import Plain\n"
            f"@rotadj.register({name!r})\nclass Kernel(Plain):\n    dtypes = ('float32',)\n"
            + textwrap.indent(textwrap.dedent(body), "    ")
        )
        return path

    return write
