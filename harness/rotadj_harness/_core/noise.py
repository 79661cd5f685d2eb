"""Random values for inputs."""

import numpy as np


def signed_noise(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise of random sign, with magnitudes from 0.5 to 1.5.

    No value is near zero, so that no matrix entry can hide behind a small one.
    """
    return random.uniform(0.5, 1.5, shape) * random.choice([-1.0, 1.0], shape)
