"""The pictures that a benchmark rotates: the default one, or those in a user's file."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from rotadj_harness._core.terminal import UsageError, one_line


@cache
def default_image() -> tuple[str, np.ndarray]:
    """The name and the pixels of the picture that is timed unless --input gives one."""
    if find_spec("skimage"):
        from skimage.data import camera

        return "camera", camera()[None] / 255
    from scipy.ndimage import gaussian_filter

    noise = np.random.default_rng(0).normal(size=(512, 512))
    picture = np.sum([width * gaussian_filter(noise, width) for width in (1, 4, 16)], axis=0)
    return "synthetic", (picture / abs(picture).max())[None]


@cache
def load_image(path: Path) -> np.ndarray:
    """Read a file as a stack of grey pictures, scaled to a largest magnitude of 1."""
    try:
        is_numpys = path.suffix.lower() == ".npy"
        values = np.load(path, allow_pickle=False) if is_numpys else _pages(path)
        if values.dtype.kind not in "biufc" or values.ndim < 2 or not values.size:
            raise ValueError(f"it holds {values.dtype} of shape {values.shape}, not an image")
    except Exception as error:  # Each of the readers has exceptions of its own.
        raise UsageError(f"cannot read {path}: {one_line(error)}") from error
    values = values.astype(np.result_type(values, np.float64))
    if not np.isfinite(values).all() or not values.any():
        faults = "NaN, infinity or only zeros"
        raise UsageError(f"{path} holds {faults}, on which nothing can be checked")
    return values.reshape(-1, *values.shape[-2:]) / abs(values).max()


def _pages(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as file:
            upright = map(ImageOps.exif_transpose, ImageSequence.Iterator(file))
            pages = [np.asarray(page.convert("F")) for page in upright]
    except UnidentifiedImageError:  # Pillow has no mode for a TIFF of doubles or complex numbers.
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            values, colour = tiff.asarray(), tiff.series[0].axes.find("S")
        return values if colour < 0 else np.moveaxis(values, colour, 0)[:3].mean(0)
    # Pages of another shape are previews.
    return np.stack([page for page in pages if page.shape == pages[0].shape])
