"""The virtual GPU as a tool of its own: its plugin, its child processes, and its cache."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

import rotadj_emulator
from rotadj_emulator import _cache

UNHOSTED = rotadj_emulator.why_unavailable("cupy", "torch")
pytestmark = pytest.mark.skipif(bool(UNHOSTED), reason=str(UNHOSTED))

KERNELS = """
    import cupy

    def run(body, threads=1):
        source = 'extern "C" __global__ void mine(volatile float* y) { %s }' % body
        cupy.RawKernel(source, "mine")((1,), (threads,), (y := cupy.zeros(8, "f4"),))
        return y

    def overrun(by=1):
        return run(f"y[threadIdx.x + {by}] = 1;" + "\\n" * by, 8)
"""
SUITE = """
    import subprocess, sys
    import cupy, pytest, rotadj_emulator
    from kernels import overrun, run

    pytestmark = pytest.mark.skipif(not cupy.cuda.runtime.getDeviceCount(), reason="no GPU")

    def test_right():
        assert cupy.cuda.Device().compute_capability == "80"
        assert run("y[0] = 2;").sum() == 2

    def test_overrun():
        assert overrun().sum() == 7

    @pytest.mark.xfail
    def test_overrun_that_is_expected_to_fail():
        assert overrun().sum() == 8

    def test_overrun_in_a_child():
        subprocess.run([sys.executable, "-c", "import kernels; kernels.overrun()"], check=True)

    def test_overrun_that_is_watched_for():
        with rotadj_emulator.watching() as seen:
            overrun()
        assert [(h.kind, h.kernel, h.file, h.line) for h in seen.hazards] == [
            ("out of bounds", "mine", "CUDA source", 1)
        ]

    def test_refused_by_the_driver():
        run('asm volatile("pmevent 1;");')

    def test_refused_by_an_adapter():
        cupy.cuda.cublas.sgetriBatched()

    def test_a_fault_in_the_driver(monkeypatch):
        monkeypatch.setattr(rotadj_emulator._hosting.active(), "launch", None)
        try:
            overrun()
        except Exception:
            pytest.skip("CUDA does not work")
"""


@pytest.fixture
def start(tmp_path):
    """Run Python beside `kernels.py` and the given files."""

    def run(*arguments, **files):
        for name, text in {"kernels": KERNELS, **files}.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.parametrize("options", [(), pytest.param(("-n", "2"), marks=pytest.mark.slow)])
def test_a_hazard_fails_its_test_and_a_refusal_skips_it(start, tmp_path, options):
    command = "-m", "pytest", "--virtual-gpu=a100", "test_mine.py", "--junitxml=out.xml"
    status, printed = start(*command, *options, test_mine=SUITE)
    cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    outcomes = {
        c.get("name")[5:]: " ".join(f"{e.tag} {e.get('message')}" for e in c) for c in cases
    }
    hazard = "failure out of bounds in kernel `mine`, at CUDA source line 1"
    expected = {
        "right": "",
        "overrun": hazard,
        "overrun_that_is_expected_to_fail": hazard,
        "overrun_in_a_child": hazard,
        "overrun_that_is_watched_for": "",
        "refused_by_the_driver": "skipped cannot emulate the PTX instruction `pmevent`",
        "refused_by_an_adapter": "skipped cannot emulate sgetriBatched",
        "a_fault_in_the_driver": "failure a fault in rotadj's virtual GPU",
    }
    assert {n: text[: len(expected[n]) or None] for n, text in outcomes.items()} == expected, (
        printed
    )
    assert (status, "2 skipped for what the virtual GPU cannot emulate" in printed) == (1, True)


COUNTED = """
    import cupy
    from kernels import run

    def test_two_launches():
        run("y[0] = 2;"), run("y[0] = 2;")

    def test_only_copies():
        assert cupy.asarray([1.0]).get() == 1

    def test_on_the_host():
        assert cupy.cuda.runtime.getDeviceCount() == 2
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-n", "1")])
def test_the_summary_names_the_tests_that_launched_nothing(start, options):
    command = "-m", "pytest", "-v", "--virtual-gpu", "--virtual-gpu-autotune", "one", *options
    status, printed = start(*command, "test_mine.py", test_mine=COUNTED)
    summary = "2 launches; 1 passed test used the GPU and launched no kernel"
    assert (status, f"{summary}\n      test_mine.py::test_only_copies\n" in printed) == (0, True)


def test_torch_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs g++" in rotadj_emulator.why_unavailable("torch")
    assert rotadj_emulator.why_unavailable("cupy") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "status"), [("right", 0), ("right or adapter", 2), ("child", 1)]
)
def test_emulate_keeps_its_own_statuses_for_pytest(start, chosen, status):
    command = "-m", "rotadj_harness", "emulate", "--card=a100", "-m", "pytest", "-k", chosen
    got, printed = start(*command, test_mine=SUITE)
    assert got == status, printed


def test_the_plugin_is_idle_until_it_is_asked(pytestconfig, python):
    assert pytestconfig.pluginmanager.has_plugin("rotadj_emulator.plugin")
    assert rotadj_emulator.installed_card() is None
    script = "import sys, rotadj_emulator.plugin; print({'numpy', 'llvmlite'} & set(sys.modules))"
    assert python(script) == "set()\n"


def test_hazards_count_in_a_late_thread_and_in_every_kind_of_child(start):
    script = """
        import multiprocessing, threading, time
        from kernels import overrun

        if __name__ == "__main__":
            for by, method in enumerate(("spawn", "fork"), start=1):
                multiprocessing.get_context(method).Process(target=overrun, args=[by]).start()
            threading.Thread(target=lambda: (time.sleep(0.3), overrun(3))).start()
    """
    status, printed = start("-m", "rotadj_harness", "emulate", "mine.py", mine=script)
    assert (status, printed.splitlines()[-1]) == (1, "rotadj: 3 hazards seen"), printed


def test_ctrl_c_in_a_kernel(start):
    script = """
        import os, signal, threading
        from kernels import run
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
        run("y[0] = 1;")
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        run("for (int i = 0;; i++) y[0] = i;")
        print("it went on")
    """
    command = "-m", "rotadj_harness", "emulate", "mine.py"
    assert start(*command, mine=script) == (130, "rotadj: interrupted\n")


@pytest.mark.parametrize("works", [pytest.param(True, marks=pytest.mark.slow), False])
def test_an_unknown_version_is_probed(start, works):
    script = f"""
        from importlib import metadata
        import cupy, rotadj_emulator
        metadata.version = lambda _: "15.1.0rc1"
        if not {works}:
            del cupy.cuda.compiler._NVRTCProgram
        rotadj_emulator.install()
        print(rotadj_emulator.why_left_out() or cupy.ones(3).sum().item())
    """
    status, printed = start("mine.py", mine=script)
    words = ["3.0"] if works else ["15.1.0rc1", "pip install 'cupy-cuda13x==14.3.*'"]
    assert (status, [each for each in words if each not in printed]) == (0, []), printed


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[:60] + bytes(20) + data[80:],
        lambda data: data[: len(data) // 2],
        lambda data: data + b"more",
    ],
)
def test_a_damaged_file_of_the_cache_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code, builds = os.urandom(200), []

    def fetch():
        return _cache.cached("key", lambda: builds.append(1) or code)

    assert (fetch(), fetch(), len(builds)) == (code, code, 1)
    (file,) = tmp_path.glob("rotadj/kernels/*")
    file.write_bytes(damage(file.read_bytes()))
    assert (fetch(), fetch(), len(builds)) == (code, code, 2)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert _cache.cached("key", lambda: 42) == 42
