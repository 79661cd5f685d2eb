"""The time limit on a worker's calls. Its clock stands still while a kernel is being compiled."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

COMPILERS = {
    # By module: the class, if any, and the function through which each kernel is compiled.
    "numba.core.dispatcher": ("Dispatcher", "compile"),
    "numba.cuda.dispatcher": ("CUDADispatcher", "compile"),
    "triton.runtime.jit": ("JITFunction", "_do_compile"),
    "cupy.cuda.compiler": (None, "_compile_with_cache_cuda"),
    "torch.utils.cpp_extension": (None, "_jit_compile"),
    "torch._dynamo.convert_frame": (None, "_compile"),
}


class _Page(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_double) for name in ("deadline", "compiling_since", "compiled")),
        *((name, ctypes.c_char * 104) for name in ("kernel", "callee")),
    )


class TimeLimit:
    """The deadline of a worker's current call, shared with its parent through a mapped file.

    The worker writes it and the parent reads it, which works even while the worker is stuck.
    """

    def __init__(self, seconds: float, path: str | None = None) -> None:
        """Create the shared file, in the parent, or open the one at `path`, in the worker."""
        descriptor, self.path = (os.open(path, os.O_RDWR), path) if path else tempfile.mkstemp()
        with open(descriptor, "r+b") as file:
            file.truncate(ctypes.sizeof(_Page))
            self._page = _Page.from_buffer(mmap.mmap(descriptor, 0))
        self._seconds, self._page.deadline = seconds, math.inf
        self._depth, self._lock, self._wrapped = 0, threading.Lock(), set[str]()

    def overdue(self) -> str | None:
        """The name of the callee, if that has overrun."""
        is_past = not self._page.compiling_since and time.monotonic() > self._page.deadline
        return self._page.callee.decode() if is_past else None

    def compilation(self) -> tuple[str, float]:
        """What is being compiled now, and how long this call has been compiling, or else 0."""
        page, since = self._page, self._page.compiling_since
        seconds = since and page.compiled + time.monotonic() - since
        return page.kernel.decode(errors="replace"), seconds

    @contextmanager
    def watch(self, grace: float = 0.0, callee: str = "a call") -> Iterator[None]:
        """Put a block under the time limit. The parent kills the worker if the block overruns."""
        for module in COMPILERS.keys() - self._wrapped:
            if module in sys.modules:
                self._wrap(module)
        self._page.callee, self._page.compiled = callee.encode(), 0
        self._page.deadline = time.monotonic() + self._seconds + grace
        try:
            yield
        finally:
            self._page.deadline = math.inf

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        """Stop the clock during a block that compiles the kernel `name`."""
        page = self._page
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                page.kernel = name.encode()[: _Page.kernel.size]
                page.compiling_since = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    spent = time.monotonic() - page.compiling_since
                    page.deadline += spent
                    page.compiled += spent
                    page.compiling_since = 0

    def _wrap(self, module: str) -> None:
        """Patch a library's compiler, so that it runs inside `compiling`."""
        self._wrapped.add(module)
        holder, name = COMPILERS[module]
        owner = getattr(sys.modules[module], holder, None) if holder else sys.modules[module]
        plain: Callable[..., object] | None = getattr(owner, name, None)
        if plain is None:  # Another version's compiling then counts, which is all that is lost.
            return

        @wraps(plain)
        def compile_off_the_clock(*args: object, **kwargs: object) -> object:
            kernel = getattr(args[0], "__name__", None) if args else None
            with self.compiling(f"`{kernel}`" if kernel else "a kernel"):
                return plain(*args, **kwargs)

        setattr(owner, name, compile_off_the_clock)
