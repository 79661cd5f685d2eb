"""The layers, the plan's cache, and the derivative rules without torch."""

import ast
import re
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest

import rotadj
from rotadj import extend, rotate
from rotadj._frontends import derivatives
from rotadj._plan import plans
from rotadj._plan.arguments import Pose
from rotadj.extend import Operation

ROOT = Path(__file__).parents[1]
LAYERS = {
    # A part may import only those before it.
    "impls/rotadj": "_model _threads _workarounds _arrays _backends _plan _frontends _api"
    " _projection _operator ndimage extend __init__",
    "harness/rotadj_emulator": "_errors _cards _cache _patching _children _findings _ptx _llvm"
    " _runtime _compiler _device _tracing _driver _cpp _adapters _hosting _startup profiling"
    " tracing plugin __init__",
    "harness/rotadj_harness": "_core _timing _results _kernels _answers _rotation _targets"
    " _commands _cli __main__ __init__",
}
MODULES = {
    ".".join(path.relative_to((ROOT / folder).parent).with_suffix("").parts): path
    for folder in LAYERS
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(path):
    """Each dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_used_by(name):
    for imported in imports_of(MODULES[name]):
        owner = imported.rpartition(".")[0]
        candidates = imported, f"{imported}.__init__", owner, f"{owner}.__init__"
        yield from [each for each in candidates if each in MODULES][:1]


def test_imports_run_one_way():
    order = [f"{Path(folder).name}.{part}" for folder in LAYERS for part in LAYERS[folder].split()]
    graph = {name: set(modules_used_by(name)) for name in MODULES}
    for name, used in graph.items():
        own, *others = (order.index(".".join(each.split(".")[:2])) for each in (name, *used))
        assert max(others, default=0) <= own, (name, used)
    assert len(list(TopologicalSorter(graph).static_order())) > 150  # It raises on a circle.


def test_the_harness_imports_only_what_is_public():
    public = {"rotadj", *(f"rotadj.{name}" for name in rotadj.__all__)}
    public |= {f"rotadj.extend.{name}" for name in extend.__all__}
    files = [*ROOT.glob("harness/**/*.py"), *ROOT.glob("scripts/*.py"), *ROOT.glob("examples/*.py")]
    used = {name for path in files for name in imports_of(path) if name.split(".")[0] == "rotadj"}
    assert "rotadj.extend.Operation" in used
    assert used <= public


def test_the_emulator_stands_alone_and_is_used_by_its_public_names():
    def imported(*patterns):
        return {name for each in patterns for path in ROOT.glob(each) for name in imports_of(path)}

    own = {name.split(".")[0] for name in imported("harness/rotadj_emulator/**/*.py")}
    assert own & {"rotadj", "rotadj_harness", "rotadj_emulator"} == {"rotadj_emulator"}
    users = "harness/rotadj_harness/**/*.py", "impls/**/*.py", "scripts/*.py", "examples/*.py"
    used = {name for name in imported(*users) if name.startswith("rotadj_emulator.")}
    assert "rotadj_emulator.Hazard" in used
    assert [name for name in used if "._" in name] == []


def test_only_an_adapter_knows_a_library():
    files = set(ROOT.glob("harness/rotadj_emulator/**/*.py"))
    files -= {*ROOT.glob("harness/rotadj_emulator/_adapters/**/*.py")}
    words = re.compile(r"cupy|triton|torch|numba|cudapy", re.I)
    code = {path.name: ast.parse(path.read_text()) for path in files}
    knowing = {
        name
        for name, tree in code.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant | ast.Name | ast.Attribute | ast.alias)
        and " " not in (text := ast.unparse(node))
        and words.search(text)
    }
    assert knowing == {"_hosting.py"}


def test_a_wheel_holds_every_file_of_the_source():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = [path.parent for path in MODULES.values() if path.name == "__init__.py"]
    patterns = "*.py", *setuptools["package-data"]["*"]
    shipped = {path for folder in packages for each in patterns for path in folder.glob(each)}
    files = {path for folder in LAYERS for path in (ROOT / folder).rglob("*.*")}
    assert {path for path in files - shipped if "__pycache__" not in path.parts} == set()


def test_values_share_a_plan_and_shapes_do_not(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    for n in range(1, 5):
        rotate(np.full((2, 4, 4), 1.0 * n), np.full(2, n), center=(n, 0.5), shift=(n, 1), fill=n)
    assert len(plans._plans) == 1
    for n in range(plans.MOST_PLANS + 1):
        rotate(np.ones((1, n)), 0.3)
    assert len(plans._plans) < plans.MOST_PLANS


@pytest.mark.parametrize("name", ["angle", "center", "shift"])
def test_the_derivative_rules_need_no_torch(noise, name):
    x, y, pose = noise(2, 5, 6), noise(2, 4, 7), Pose(np.array(0.4), noise(2) + 2, noise(2))
    operator = derivatives.Operator(Operation.FORWARD, "bicubic", None, 1.5, y.shape)
    rule, step = (
        (derivatives.Framework(), operator, derivatives.Inputs(x, pose)),
        noise(*getattr(pose, name).shape),
    )

    def moved(by):
        changed = pose._replace(**{name: getattr(pose, name) + by * step})._asdict()
        return rotate(x, **changed, method="bicubic", fill=1.5, output_shape=(4, 7))

    change = (moved(1e-6) - moved(-1e-6)) / 2e-6
    tangents = [None, *(step if each == name else None for each in Pose._fields), None]
    np.testing.assert_allclose(derivatives.push_forward(*rule, tangents), change, atol=1e-6)
    assert np.vdot(derivatives.pull_back_to(name, *rule, y), step) == pytest.approx(
        np.vdot(change, y)
    )
