"""Random calls beside `Definition`, which shares no code with the library."""

import ast
import inspect

import numpy as np
import pytest
from random_calls import MODES, drawn, error_of
from scipy import ndimage

from rotadj_harness._rotation import definition
from rotadj_harness._rotation.definition import Definition


def test_the_oracle_imports_nothing_of_ours():
    nodes = ast.walk(ast.parse(inspect.getsource(definition)))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "import numpy as np" in imports
    assert not [line for line in imports if "rotadj" in line]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("method", "order"), [("nearest", 0), ("bilinear", 1), ("spline4", 4)])
def test_the_oracle_is_scipys_spline_of_numpys_padding(noise, mode, method, order):
    x, fill = noise(5, 7), {"constant_values": 1.5} if mode == "constant" else {}
    oracle = Definition(x.shape, (9, 4), 0.6, (1.2, 8), (3.3, -2), method, mode, 1.5)
    padded, places = np.pad(x, 60, mode, **fill), oracle.positions() + 60
    right = ndimage.map_coordinates(padded, places, order=order).reshape(9, 4)
    np.testing.assert_allclose(oracle.rotate(x), right, atol=1e-12)
    np.testing.assert_allclose(oracle.window((2, 1), (4, 3)).rotate(x), right[2:6, 1:], atol=1e-12)


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("reference", range(40)),
        pytest.param("torch", range(40, 55), marks=pytest.mark.slow),
        pytest.param("numba-cpu", range(5000), marks=pytest.mark.exhaustive),
    ],
    ids=["reference", "torch", "numba-cpu"],
)
def test_random_calls_agree_with_the_oracle(backend, seeds):
    for seed in seeds:
        assert error_of(*drawn(seed), seed, backend=backend) < 1, (seed, drawn(seed))
