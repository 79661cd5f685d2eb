"""Reconstruct the Shepp-Logan phantom from 64 projections with LSQR."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.sparse.linalg import lsqr
from skimage.data import shepp_logan_phantom
from skimage.transform import resize

import rotadj

SIDE, VIEWS = 128, 64
phantom = resize(shepp_logan_phantom(), (SIDE, SIDE))
scanner = rotadj.Projection(phantom.shape, np.linspace(0, np.pi, VIEWS, endpoint=False))
sinogram = scanner(phantom)
image = lsqr(scanner.to_scipy(), sinogram.ravel(), iter_lim=200)[0].reshape(SIDE, SIDE)
print(f"relative error {np.linalg.norm(image - phantom) / np.linalg.norm(phantom):.3f}")

pictures = {"phantom": phantom, "sinogram": sinogram, "LSQR": image}
figure, panels = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
    panel.imshow(picture, cmap="gray")
    panel.set_title(title)
figure.savefig("tomography.png")
