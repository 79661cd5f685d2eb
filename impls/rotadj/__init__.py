"""Image rotation with an exact adjoint and gradients, on interchangeable backends."""

from rotadj._api import rotate, rotate_adjoint, rotate_dangle
from rotadj._backends.registry import BackendInfo, BackendUnavailableError, backends, register
from rotadj._model.backend import Backend, Geometry
from rotadj._operator import Rotation
from rotadj._threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "Geometry",
    "Rotation",
    "backends",
    "get_num_threads",
    "register",
    "rotate",
    "rotate_adjoint",
    "rotate_dangle",
    "set_num_threads",
]
