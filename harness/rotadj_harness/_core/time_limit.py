"""The time limit of a call in a worker. Its clock stands still while a kernel is being compiled."""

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

_DEADLINE, _COMPILING_SINCE, _COMPILED = range(3)
_NAME, _CALLEE = slice(24, 128), slice(128, 192)


class TimeLimit:
    """The deadline of a worker's current call, shared with its parent through a mapped file.

    The worker writes it and the parent reads it, which works even while the worker is stuck.
    """

    def __init__(self, seconds: float, path: str | None = None) -> None:
        """Create the shared file, in the parent, or open the one at `path`, in the worker."""
        descriptor, self.path = (os.open(path, os.O_RDWR), path) if path else tempfile.mkstemp()
        with open(descriptor, "r+b") as file:
            file.truncate(_CALLEE.stop)
            self._page = mmap.mmap(descriptor, _CALLEE.stop)
        self.seconds, self._times = seconds, memoryview(self._page)[: _NAME.start].cast("d")
        self._times[_DEADLINE] = math.inf
        self._depth, self._lock, self._wrapped = 0, threading.Lock(), set[str]()

    def is_past(self) -> bool:
        return not self._times[_COMPILING_SINCE] and time.monotonic() > self._times[_DEADLINE]

    @property
    def callee(self) -> str:
        return self._text(_CALLEE)

    def compilation(self) -> tuple[str, float] | None:
        """What is being compiled now, and how long this call has been compiling."""
        if not (since := self._times[_COMPILING_SINCE]):
            return None
        name = self._text(_NAME)
        return name, self._times[_COMPILED] + time.monotonic() - since

    @contextmanager
    def watch(self, grace: float = 0.0, callee: str = "a call") -> Iterator[None]:
        """Put a block under the time limit. The parent kills the worker if the block overruns."""
        for module in COMPILERS.keys() - self._wrapped:
            if module in sys.modules:
                self._wrap(module)
        self._put(_CALLEE, callee)
        self._times[_COMPILED] = 0
        self._times[_DEADLINE] = time.monotonic() + self.seconds + grace
        try:
            yield
        finally:
            self._times[_DEADLINE] = math.inf

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        """Stop the clock during a block that compiles the kernel `name`."""
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._put(_NAME, name)
                self._times[_COMPILING_SINCE] = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    spent = time.monotonic() - self._times[_COMPILING_SINCE]
                    self._times[_DEADLINE] += spent
                    self._times[_COMPILED] += spent
                    self._times[_COMPILING_SINCE] = 0

    def _put(self, place: slice, text: str) -> None:
        size = place.stop - place.start
        self._page[place] = text.encode()[:size].ljust(size, b"\0")

    def _text(self, place: slice) -> str:
        return self._page[place].rstrip(b"\0").decode(errors="replace")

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
