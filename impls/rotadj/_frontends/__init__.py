"""The ways in for arrays that need more than a plan: torch's, JAX's, Dask's and Numba's."""
