"""Find the angle and shift between two pictures with JAX, by Gauss-Newton steps from no motion."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import rotadj

row, column = jnp.indices((64, 64))
scene = sum(
    jnp.exp(-((row - y) ** 2 + (column - x) ** 2) / width)
    for y, x, width in [(20, 24, 60), (42, 26, 40), (30, 44, 80)]
)


def moved(pose):
    return rotadj.rotate(scene, pose[0], shift=pose[1:], method="bicubic")


observed = moved(jnp.array([0.35, 2.5, 4.0]))


@jax.jit
def step(pose):
    slopes = jax.jacfwd(moved)(pose).reshape(-1, 3)
    residual = (moved(pose) - observed).ravel()
    return pose - jnp.linalg.solve(slopes.T @ slopes, slopes.T @ residual)


pose = jnp.zeros(3)
for _ in range(10):
    pose = step(pose)
print(f"angle {pose[0]:.3f}, shift ({pose[1]:.2f}, {pose[2]:.2f})")

figure, panels = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
pictures = {"scene": scene, "observed": observed, "registered scene": moved(pose)}
for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
    panel.imshow(picture, cmap="gray")
    panel.set_title(title)
figure.savefig("jax_registration.png")
