"""Lazy rotation of Dask arrays. `calls` is the way in."""
