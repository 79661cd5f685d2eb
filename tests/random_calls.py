"""Seeded random calls over modes, frames, shifts and sizes, and their check against the oracle."""

import numpy as np
from whole_definition import Definition

import rotadj

MODES = "constant", "edge", "reflect", "symmetric", "wrap"
METHODS = "nearest", "bilinear", "bicubic", "spline2", "spline3", "spline4", "spline5"
ROTATIONS = "rotate", "rotate_adjoint", "rotate_dangle"
PROJECTIONS = "project", "project_adjoint"


def drawn(seed, functions=ROTATIONS + PROJECTIONS, methods=METHODS, longest=1500):
    """A function's name and a geometry. Many are small windows on a large image's far parts."""
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    function = one_of(*functions)
    longest = min(longest, 150) if function in PROJECTIONS else longest
    sides = [random.integers(1, one_of(3, 12, 70, longest, longest) + 1) for _ in range(2)]
    frame = [random.integers(1, one_of(3, 12, 40) + 1) for _ in range(2)]
    frame[0] = one_of(*[frame[0]] * 5, 140)  # So long a frame is made in several blocks.
    angle = one_of(*random.uniform(-7, 7, 3), 0.0, random.integers(-4, 5) * np.pi / 2)
    center = one_of("middle", "fft", tuple(random.uniform(-0.5, 1.5, 2) * sides))
    # The window looks at a place in the image, on its border, or several images away.
    place = [one_of(*random.uniform(0, n, 2), 0, n, random.uniform(-4, 5) * n) for n in sides]
    still = Definition(tuple(sides), tuple(frame), angle, center)
    down, across = place - still.positions().mean(1)
    cos, sin = np.cos(angle), np.sin(angle)
    shift = np.array([sin * across - cos * down, -sin * down - cos * across])
    shift = one_of(shift, shift, shift.round(), (2 * shift).round() / 2, 0 * shift)
    mode = "constant" if function in PROJECTIONS else one_of(*MODES)
    fill = one_of(0, 1.5) if function == "rotate" else 0
    return function, still._replace(
        shift=tuple(shift), method=one_of(*methods), mode=mode, fill=fill
    )


def error_of(function, definition, seed, convert=np.asarray, backend=None):
    """How far the library is from the oracle, as a share of what the manual's accuracy allows."""
    sides, frame, angle, center, shift, method, mode, fill = definition
    shape = {"rotate_adjoint": frame, "project_adjoint": frame[1:]}.get(function, sides)
    source = np.random.default_rng(seed).uniform(-1, 1, shape)
    options = {
        "rotate": {"output_shape": frame, "mode": mode, "fill": fill},
        "rotate_dangle": {"output_shape": frame, "mode": mode},
        "rotate_adjoint": {"input_shape": sides, "mode": mode},
        "project": {"detectors": frame[1]},
        "project_adjoint": {"input_shape": sides},
    }[function] | {"center": center, "shift": shift, "method": method, "backend": backend}
    got = np.asarray(getattr(rotadj, function)(convert(source), angle, **options))
    right = getattr(definition, function)(source)
    assert got.shape == right.shape
    # The manual's 1e-11 is for one sample. A sum has many, and a derivative has the centre's lever.
    growth = {
        "rotate_adjoint": np.sqrt(source.size),
        "rotate_dangle": 1 + abs(definition.positions()).max() + sum(sides),
        "project": np.sqrt(sum(sides)),
    }.get(function, 1)
    return abs(got - right).max() / (1e-11 * growth)
