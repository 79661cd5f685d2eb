"""`rotadj check`, `selftest` and `doctor`, as a kernel's author meets them."""

import re
from functools import partial, partialmethod
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from rotadj import Backend, Geometry
from rotadj.extend import Operation, get_backend
from rotadj_emulator import why_unavailable
from rotadj_harness._commands.check import command, selftest
from rotadj_harness._commands.check.client import CheckClient
from rotadj_harness._core import forking
from rotadj_harness._core.comparisons import Violation, nowhere, require_all
from rotadj_harness._core.trial import Scope
from rotadj_harness._results.reading import read_table
from rotadj_harness._results.rows import CheckRow
from rotadj_harness._rotation import oracle, windows
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.diagnosis import likely_cause
from rotadj_harness._rotation.planted.plain import Differentiable
from rotadj_harness._rotation.problems import GuardedBackend
from rotadj_harness._rotation.strategies import has_clear_taps
from rotadj_harness._rotation.trial import RotationTrial
from rotadj_harness._targets.loading import opening_imports
from rotadj_harness._targets.subjects import Rotation
from rotadj_harness._targets.target import Target

FAULTS = selftest.HERE / "faults.py"
WRONG_ADJOINT = """
    def adjoint(self, y, out, geometry):
        self.forward(y, out, geometry._replace(angle=-geometry.angle))
"""


def statuses(folder, name):
    return {row.status for row in read_table(Path(folder), CheckRow) if row.backend == name}


@pytest.mark.parametrize(
    "is_quick",
    [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.exhaustive)],
)
def test_every_planted_fault_is_caught_and_no_right_kernel_is(cli, monkeypatch, is_quick):
    def client(check):
        """The faults always get every case, since some show only in the large ones."""
        is_right = check.target.subject.file.name == "honest.py"
        return CheckClient(check._replace(scope=Scope(quick=is_quick and is_right)))

    monkeypatch.setattr(selftest, "CheckClient", client)
    status, printed = cli("selftest")
    assert status == 0, printed
    total, caught, *rivals = map(int, re.findall(r"\d+", re.search("caught, of.*", printed)[0]))
    assert caught == total >= 20
    assert max(rivals) < total / 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("half-pixel-centre", "the centre is off by half a pixel"),
        ("clamped-border", "only the border differs"),
        ("stray-conjugate", "stray conjugate"),
        ("skipped-row", "only row 32"),
        ("overrun", "memory outside the output of forward was written"),
    ],
)
def test_a_known_pattern_is_named(tmp_path, fault, cause):
    assert cause in selftest.first_failure(Target(Rotation(fault, FAULTS)), tmp_path, seed=3).detail


def test_a_failure_comes_with_evidence_and_repeats(cli, kernel_file, python, tmp_path):
    path = kernel_file("mine", WRONG_ADJOINT)
    options = "--seed=5", "--law=reference", "--law=adjoint"
    status, printed = cli("check", path, "--out", "first", *options)
    assert status == 1
    assert "the adjoint equals the rotation by -angle" in printed
    assert cli("check", path, "--out", "second", *options)[0] == 1
    assert Path("first/check.csv").read_text() == Path("second/check.csv").read_text()

    row = next(row for row in read_table(Path("first"), CheckRow) if row.law == "adjoint")
    assert row.error > row.bound
    assert re.search(r"on 1x[123]x[123] ", row.detail)
    script = tmp_path / "first" / re.search(r"failures/\S+\.py", row.detail)[0]
    assert Image.open(script.with_suffix(".png")).width > 500
    assert "AssertionError" in python(script, status=1)
    kernel_file("mine")
    assert python(script) == ""


@pytest.mark.slow
def test_a_crash_a_hang_and_a_compile_error_spoil_no_other_backend(cli, kernel_file):
    bodies = {
        "dies": "os.abort()",
        "hangs": "time.sleep(1000)",
        "miscompiles": "raise RuntimeError('error: no such type\\n' + 'IR ' * 20000)",
    }
    files = [
        kernel_file(name, f"def forward(self, x, out, geometry): {body}")
        for name, body in bodies.items()
    ]
    status, _ = cli(
        "check",
        *files[:1],
        kernel_file("fine"),
        *files[1:],
        "absent",
        "--quick",
        "--timeout",
        5,
        "--out",
        "run",
    )
    assert status == 1
    expected = [{"crash", "skip"}, {"timeout", "skip"}, {"crash", "skip"}, {"pass", "skip"}]
    assert [statuses("run", name) for name in (*bodies, "fine")] == expected
    for row in read_table(Path("run"), CheckRow):
        if row.status in ("crash", "timeout"):
            assert len(row.detail) < 300
            assert "forward" in Path("run", re.search(r"logs/\S+\.log", row.detail)[0]).read_text()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def broken(:\n", "SyntaxError"),
        ("import rotadj\n", "registers no backend"),
        ("\nimport no_such_module\n", "line 2: ModuleNotFoundError"),
        (
            "import rotadj\n@rotadj.register('k')\n"
            "class K(rotadj.Backend):\n  def forward(self, x): ...\n",
            "forward(self, x, out, geometry)",
        ),
    ],
)
def test_a_wrong_file_is_exit_2(cli, tmp_path, source, words):
    (tmp_path / "kernel.py").write_text(source)
    status, printed = cli("check", "kernel.py", "--out", "run")
    assert (status, words in printed, "Traceback" in printed) == (2, True, False)
    assert not Path("run/check.csv").exists()


def test_an_earlier_table_is_never_replaced(cli):
    Path("check.csv").write_text("precious")
    status, printed = cli("check", "numba-cpu", "--out", ".")
    assert (status, "exists already" in printed, Path("check.csv").read_text()) == (
        2,
        True,
        "precious",
    )


def test_an_entry_point_and_a_user_s_own_suite(kernel_file, python, tmp_path):
    kernel_file("plugged", WRONG_ADJOINT)
    info = tmp_path / "plugged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rotadj.backends]\nplugged = plugged_kernel:Kernel\n")
    (tmp_path / "test_mine.py").write_text(
        "import rotadj_harness\ntest = rotadj_harness.law_tests('plugged')"
    )
    printed = python(
        "import pytest; raise SystemExit(pytest.main(['-q', '-k', 'adjoint or scaling']))", status=1
    )
    assert "1 failed, 1 passed" in printed
    assert "rotation by -angle" in printed


@pytest.mark.slow
def test_doctor(cli):
    status, printed = cli("doctor")
    assert status == 0
    assert re.search(r"numba-cpu +runs on cpu", printed)
    assert re.search(r"cupy-atomic +(runs on cuda|has no GPU here.*emulated)", printed)
    assert printed.count("compiles to native atomics") == 2


@pytest.mark.slow
def test_an_outside_fft_may_shear_in_another_order():
    class Transposed(Backend):
        """Columns, rows, columns."""

        methods, dtypes = ("fft",), ("float64",)

        def _run(self, op, source, out, geometry, *direction):
            swapped = Geometry("fft", -geometry.angle, geometry.center[:, ::-1])
            result, rates = (
                np.empty(source.mT.shape),
                [d[:, [0, 2, 1]] * (-1, 1, 1) for d in direction],
            )
            getattr(get_backend("numba-cpu"), op)(source.mT, result, swapped, *rates)
            out[...] = result.mT

        forward, adjoint, tangent, tangent_adjoint = map(partial(partialmethod, _run), Operation)

    trial = RotationTrial(Transposed())
    for step in trial.steps(Scope()):
        assert trial.attempt(step, 0, Scope()).problem is None, step


def test_a_one_sided_derivative_next_to_a_kink_is_no_fault():
    for seed in range(40):
        case = Case((1, 7, 7), ((np.pi / 2 + 1e-7, 0.0, 0.0),), seed=seed, dtype="complex128")
        assert require_all(RotationTrial(Differentiable()).claims("tangent", case)).excess <= 1


@pytest.mark.parametrize(
    ("pose", "clear"),
    [
        ((0.6, 3.5, 2.5), True),
        ((np.pi, 3.25, 2.0), True),  # Its rows lie between pixels, and its columns on them.
        ((2e-16, 2.0, 4.0), False),
        ((54.4, 3.0, 1.0), False),
        ((np.pi / 2, 3 + 4e-15, 1.0), False),
    ],
)
def test_no_nan_is_traced_where_the_reference_s_rounding_decides_a_tap(pose, clear):
    assert has_clear_taps(Case((1, 6, 6), (pose,))) == clear


@pytest.mark.slow
def test_a_shared_failure_is_told_once_and_reaches_junit(cli, kernel_file):
    options = "--quick", "--junit=reports/laws.xml", "--out=run"
    status, printed = cli("check", kernel_file("<mine>", WRONG_ADJOINT), *options)
    assert (status, printed.count("rotation by -angle")) == (1, 1)
    assert "Fails reference, adjoint, history" in printed
    suite = ElementTree.parse("reports/laws.xml").find("testsuite")
    rows = read_table(Path("run"), CheckRow)
    assert (suite.get("name"), suite.get("failures"), len(suite)) == ("<mine>", "3", len(rows))
    assert "-angle" in suite.find("testcase[@name='adjoint-bilinear-float32']/failure").text


def test_fail_fast_stops_everything(cli, kernel_file):
    files = kernel_file("wrong", WRONG_ADJOINT), kernel_file("right")
    assert cli("check", *files, "--fail-fast", "--out=run")[0] == 1
    assert [(r.backend, r.law) for r in read_table(Path("run"), CheckRow)] == [
        ("wrong", "reference")
    ]


def test_a_kernel_with_no_adjoint_is_checked_as_far_as_it_goes(cli, kernel_file):
    assert cli("check", kernel_file("half", "adjoint = None"), "--quick", "--out=run")[0] == 0
    rows = {row.law: row for row in read_table(Path("run"), CheckRow)}
    assert (rows["reference"].status, rows["adjoint"].detail) == (
        "pass",
        "the backend has no adjoint",
    )


@pytest.mark.parametrize(
    ("shape", "law", "status"),
    [("3x41x43", "reference", 1), ("41x43", "reference", 0), ("3x900x901", "large", 1)],
)
@pytest.mark.slow
def test_a_shape_of_the_user_s_choice(cli, kernel_file, shape, law, status):
    body = """
        def forward(self, x, out, geometry):
            super().forward(x, out, geometry)
            out[2:, x.shape[1] // 3, x.shape[2] // 3] += x.shape[1] in (41, 900)
    """
    options = f"--shape={shape}", f"--law={law}", "--quick"
    assert cli("check", kernel_file("picky", body), *options)[0] == status


def test_a_case_that_is_left_out_is_named(cli, kernel_file):
    body = """
        def adjoint(self, y, out, geometry):
            time.sleep(0.2 * (y.size > 10**5))
            super().adjoint(y, out, geometry)
    """
    options = "--law=large", "--law=batch", "--timeout=5"
    status, printed = cli("check", kernel_file("slow", body), *options)
    assert status == 0
    assert re.search(
        "Not checked for slow, in large: .*1x4157x4231.*67x509x521.* over 5 s", printed
    )


def test_a_failure_by_chance_is_called_that_and_its_script_repeats(cli, kernel_file, python):
    body = """
        def adjoint(self, y, out, geometry):
            super().adjoint(y, out, geometry)
            out[0, 0, 0] += y.size > 50 and np.random.default_rng().random() < 0.2
    """
    status, printed = cli("check", kernel_file("racy", body), "--law=races", "--out=run")
    (row,) = read_table(Path("run"), CheckRow)
    assert (status, row.detail.startswith("the same input gives different results")) == (1, True)
    script = Path("run", re.search(r"failures/\S+\.py", printed)[0]).absolute()
    assert "repeats=2000" in script.read_text()
    assert "AssertionError" in python(script, status=1)


def test_an_image_that_is_all_border_gets_no_blame_on_its_border():
    case = Case((1, 9, 9), ((0.6, 30.0, 4.0),))
    wrong = Violation(nowhere("forward differs", np.eye(9)[None]))
    assert likely_cause(GuardedBackend(Differentiable()), case, wrong) is None


@pytest.mark.parametrize("operation", Operation)
@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic"])
def test_a_window_has_the_values_of_the_whole(operation, method):
    case = Case(
        (2, 90, 77),
        ((2.2, 40.3, 30.0),),
        method=method,
        shifts=((3.5, -1.2),),
        output_sides=(70, 95),
    )
    x = case.images(0, operation)
    whole = oracle.exact(operation, x, case)
    for window in windows.samples(whole.shape, case.random(0)):
        small, source = windows.crop(operation, case, window)
        np.testing.assert_allclose(
            oracle.exact(operation, x[source], small), whole[window], atol=1e-10
        )


@pytest.mark.parametrize(("precision", "status"), [(None, 1), ("float16", 0)])
def test_a_backend_may_declare_a_coarser_precision(cli, kernel_file, precision, status):
    body = f"""
        precision = {precision!r}
        def forward(self, x, out, geometry):
            super().forward(x.astype("float16"), out, geometry)
    """
    assert cli("check", kernel_file("coarse", body), "--quick", "--fail-fast")[0] == status


def test_an_adjoint_that_loses_terms_is_told_once(cli, kernel_file):
    body = """
        def adjoint(self, y, out, geometry):
            super().adjoint(y, out, geometry)
            lost = np.zeros_like(y)
            lost[:, 1::3, 1::4] = y[:, 1::3, 1::4]
            share = np.empty_like(out)
            super().adjoint(lost, share, geometry)
            out -= share
    """
    status, printed = cli("check", kernel_file("lossy", body), "--quick", "--method=bilinear")
    assert (status, printed.count("the adjoint loses terms")) == (1, 1)


def test_compiling_is_outside_the_time_limit_and_is_shown(cli, kernel_file):
    body = """
        def forward(self, x, out, geometry):
            self.idle()
            super().forward(x, out, geometry)

        import numba
        from numba.extending import overload

        @overload(time.thread_time_ns)
        def slow_to_compile():
            time.sleep(1.2)
            return lambda: 0

        idle = staticmethod(numba.njit(lambda: time.thread_time_ns()))
    """
    path = kernel_file("late", body)
    path.write_text("import numba\n" + path.read_text())
    status, printed = cli("check", path, "--law=reference", "--quick", "--timeout=1")
    assert (status, "compiling `<lambda>`" in printed) == (0, True), printed


def test_a_watch_checks_each_save_and_the_last_failure_first(cli, kernel_file, monkeypatch):
    def body(factor):
        return f"""
            def adjoint(self, y, out, geometry):
                super().adjoint(y, out, geometry)
                out *= {factor}
        """

    saves, wait = [body(3), "def broken(:", body(1)], command.wait_for_a_save

    def save(known):
        if not saves:
            raise KeyboardInterrupt
        kernel_file("mine", saves.pop(0))
        wait(known)

    monkeypatch.setattr(command, "wait_for_a_save", save)
    options = "--watch", "--quick", "--law=linearity", "--law=history", "--out=run"
    status, printed = cli("check", kernel_file("mine", body(2)), *options)
    assert (status, "SyntaxError" in printed) == (130, True)
    rounds = [read_table(Path("run", n), CheckRow) for n in "124"]
    assert [[(row.law, row.status) for row in rows] for rows in rounds] == [
        [("linearity", "pass"), ("history", "fail")],
        [("history", "fail"), ("linearity", "pass")],
        [("history", "pass"), ("linearity", "pass")],
    ]
    cases = [
        re.search(", on ([^;]*)", rows[n].detail)[1]
        for rows, n in zip(rounds, (1, 0), strict=False)
    ]
    assert cases[0] == cases[1]


@pytest.mark.slow
def test_a_worker_where_there_is_no_fork(cli, kernel_file, monkeypatch):
    monkeypatch.setattr(forking, "CAN_FORK", False)
    assert cli("check", kernel_file("wrong", WRONG_ADJOINT), "--law=adjoint", "--quick")[0] == 1


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ('"""Text."""\nimport torch.nn as nn\nfrom numba import cuda', {"torch", "numba.cuda"}),
        ('import os\nos.environ["TRITON_INTERPRET"] = "1"\nimport triton', set()),
        ("import torch\nimport settings\nimport triton", {"torch"}),
    ],
)
def test_only_what_a_file_opens_with_is_imported_ahead(tmp_path, source, modules):
    (tmp_path / "settings.py").touch()
    (tmp_path / "kernel.py").write_text(source)
    assert opening_imports(tmp_path / "kernel.py") & {"torch", "triton", "numba.cuda"} == modules


def test_a_replay_of_a_large_result_fails(cli, kernel_file):
    body = """
    methods, kept = ("bilinear",), {}
    def forward(self, x, out, geometry):
        key = x.shape, x.ravel()[::1000].tobytes(), geometry.angle.tobytes()
        if x.size < 10**6 or key not in self.kept:
            super().forward(x, out, geometry)
            self.kept[key] = out.copy()
        out[...] = self.kept[key]
    """
    status, printed = cli(
        "check", kernel_file("replaying", body), "--law=sizes", "--shape=1030x1025"
    )
    assert (status, "as if it came from a cache" in printed) == (1, True), printed


@pytest.mark.slow
@pytest.mark.skipif(bool(UNHOSTED := why_unavailable("cupy")), reason=str(UNHOSTED))
def test_workers_that_share_a_check_give_every_row_in_order(cli):
    laws, dtypes = ("reference", "adjoint"), ("float32", "float64", "complex64")
    options = [f"--law={each}" for each in laws] + [f"--dtype={each}" for each in dtypes]
    status, printed = cli("check", "cupy", "--quick", "--method=nearest", *options, "--out", "run")
    rows = [(row.law, row.dtype, row.status) for row in read_table(Path("run"), CheckRow)]
    assert (status, rows) == (0, list(product(laws, dtypes, ["pass"]))), printed
