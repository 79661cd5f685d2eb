"""The manual's code runs, its figures are those of results/, and the examples do what they say."""

import re
import runpy
from dataclasses import fields
from pathlib import Path

import cv2
import kornia
import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import transform

from rotadj import rotate
from rotadj_harness._results.rows import BenchRow, CheckRow
from rotadj_harness._rotation.trial import LAWS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
TEXTS = {name: path.read_text() for name, path in PAGES.items()}
EQUIVALENTS = re.findall(r"^\| ([\w-]+) \| `(.*)` \| `(.*)` \|$", TEXTS["conventions.md"], re.M)


@pytest.mark.usefixtures("registry")
@pytest.mark.parametrize("name", sorted(name for name in TEXTS if "```python" in TEXTS[name]))
def test_the_code_of_a_page(name):
    code = "\n".join(re.findall(r"```python\n(.*?)```", TEXTS[name], re.S))
    assert "assert" in code  # The page's own assertions are the test.
    exec(code, {"__name__": "page"})


def test_links_laws_and_columns():
    for name, text in TEXTS.items():
        for link in re.findall(r"\]\(([^)#]+)", text):
            assert (PAGES[name].parent / link).exists()
    assert [law for law in LAWS if f"`{law}`" not in TEXTS["laws.md"]] == []
    columns = [field.name for kind in (BenchRow, CheckRow) for field in fields(kind)]
    assert [name for name in columns if f"`{name}`" not in TEXTS["result-files.md"]] == []


def test_the_figures_come_from_the_recorded_tables():
    figures = runpy.run_path(str(ROOT / "scripts" / "figures.py"))
    home = ROOT / re.search(r"`(results/[\w-]+)`", TEXTS["benchmarks.md"])[1]
    for page in figures["PAGES"]:
        assert figures["filled"](page.read_text(), home) == page.read_text()


def test_the_same_call_elsewhere(noise):
    x = noise(9, 12, dtype="float32")
    names = {
        "x": x,
        "t": torch.from_numpy(x)[None, None],
        "h": 9,
        "w": 12,
        "a": 0.6,
        "deg": 0.6 * 180 / np.pi,
    }
    names |= {
        "cv2": cv2,
        "kornia": kornia,
        "ndimage": ndimage,
        "transform": transform,
        "torch": torch,
    }
    assert {library for library, *_ in EQUIVALENTS} == {"SciPy", "OpenCV", "scikit-image", "kornia"}
    for _, theirs, ours in EQUIVALENTS:
        np.testing.assert_allclose(
            eval(theirs, names), eval(ours, names | {"rotate": rotate}), atol=2e-5
        )


def test_nnlib_s_published_values():
    """From the documentation and the tests of NNlib.jl's imrotate."""
    x = np.zeros((6, 6))
    x[2:4, 3] = 1
    published = np.zeros((6, 6))
    published[2:5, 2:5] = [0, 0.292893, 0.585786], [0.0857864, 1, 0.292893], [0, 0.0857864, 0]
    np.testing.assert_allclose(rotate(x, -np.pi / 4, center="fft"), published, atol=1e-6)
    dot = np.zeros((4, 4))
    dot[1, 1] = 1
    assert np.argwhere(rotate(dot, -np.pi / 2, center="fft")).tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("tomography", lambda error: error < 0.13),
        ("registration", lambda *found: found == pytest.approx((0.35, 28, 35.5), abs=0.02)),
        ("dask_stack", lambda before, after: after < before / 10),
    ],
)
@pytest.mark.slow
def test_an_example(python, tmp_path, name, holds):
    printed = python(ROOT / "examples" / f"{name}.py")
    assert holds(*map(float, re.findall(r"\d+\.\d+", printed))), printed
    assert (tmp_path / f"{name}.png").stat().st_size > 5000


def test_the_example_kernels(cli):
    status, printed = cli(
        "check", ROOT / "examples" / "buggy_kernel.py", "--quick", "--out", "buggy"
    )
    assert (status, "the adjoint equals the rotation by -angle" in printed) == (1, True)
    assert list(Path("buggy/failures").glob("*.png"))
    assert cli("check", ROOT / "examples" / "mended_kernel.py", "--dtype=float32")[0] == 0
