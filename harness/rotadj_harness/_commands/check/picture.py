"""The picture of a failure."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rotadj_harness._core.comparisons import Comparison

PANEL, GAP = 256, 20


def write_picture(path: Path, comparison: Comparison) -> None:
    """Draw the image with the worst error: the result, the expected one, and the excess in red."""
    excess = comparison.excess()
    whole, (height, width) = excess.shape, np.atleast_2d(excess).shape[-2:]
    parts = comparison.got, comparison.expected, excess
    stacks = [np.broadcast_to(part, whole).reshape(-1, height, width) for part in parts]
    worst = np.argmax(stacks[2].max((1, 2)))
    got, expected, excess = (np.nan_to_num(s[worst], posinf=1e30, neginf=-1e30) for s in stacks)
    scale = 2 * (abs(expected).max() or abs(got).max() or 1)
    # The maxima of blocks shrink the excess to a panel, so that one wrong pixel is not lost.
    for axis, size in enumerate((height, width)):
        excess = np.maximum.reduceat(excess, np.arange(0, size, -(-size // PANEL)), axis)
    flags = np.where((excess > 1)[..., None], (0.85, 0.1, 0.1), (0.93, 0.93, 0.93))
    greys = [np.clip(0.5 + part.real / scale, 0, 1) for part in (got, expected)]

    picture = Image.new("RGB", (3 * PANEL + 4 * GAP, PANEL + 3 * GAP), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((GAP, 4), f"{comparison.what} (image {worst}, {height} x {width})", "black")
    titles = "got (real part)", "expected (real part)", "red: error over its bound"
    for n, (title, pixels) in enumerate(zip(titles, [*greys, flags], strict=True)):
        panel = Image.fromarray((255 * pixels).astype(np.uint8))
        left = GAP + n * (PANEL + GAP)
        picture.paste(panel.resize((PANEL, PANEL), Image.Resampling.NEAREST), (left, 2 * GAP))
        draw.text((left, GAP + 4), title, "black")
    picture.save(path)
