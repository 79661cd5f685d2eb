"""Compiling each kernel when it is first needed, from parts that kernels share."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np

from rotadj._backends.cpu import calls, native, sinograms, team
from rotadj._backends.cpu.calls import DOUBLE, FLAG, WORD, ArgumentKind, ArrayKind
from rotadj._backends.cpu.filtering import filter_tile
from rotadj._backends.cpu.frames import Frame, Motion
from rotadj._backends.cpu.gather import gather
from rotadj._backends.cpu.interleaved import interleaved, transpose
from rotadj._backends.cpu.rates import sum_rates
from rotadj._backends.cpu.scatter import add_at, fold, scatter, scatter_and_fold, scatter_atomically
from rotadj._backends.cpu.smearing import smear
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import Strip, Work
from rotadj._backends.cpu.tasks import Schedule, run_tasks
from rotadj._backends.cpu.vectors import Value
from rotadj._model.job import Variant
from rotadj._model.methods import BASES

Kernel = Callable[..., None]
"""A compiled kernel. It takes the arguments that `calls` describes."""

Staged = Callable[..., Value | None]
"""A function that writes the code of a kernel or of a routine."""

POSES = ArrayKind(DOUBLE, 2)
STRIP = Strip._make(FLAG if name in ("add", "opens", "closes") else WORD for name in Strip._fields)
GEOMETRY = STRIP, *(each._make([DOUBLE] * len(each._fields)) for each in (Frame, Motion))
"""The types of the records that tell a routine where to work."""


class Storage(NamedTuple):
    """How a kernel's two arrays lie in memory."""

    source: np.dtype
    target: np.dtype
    is_contiguous: bool
    """Whether the target is C-contiguous."""

    @classmethod
    def of(cls, source: np.ndarray, target: np.ndarray) -> "Storage":
        return cls(source.dtype, target.dtype, target.flags.c_contiguous)

    @property
    def kinds(self) -> tuple[ArrayKind, ArrayKind]:
        is_packed = self.source.kind == "V"  # Rows of several channels have no gaps.
        return ArrayKind(self.source, 3, is_packed), ArrayKind(self.target, 3, self.is_contiguous)


@cache
def rotation_kernel(
    variant: Variant, atomic: bool, is_finite: bool, storage: Storage, group: int, slides: bool
) -> Kernel:
    """The kernel of one operator: `run_tasks`, linked to that operator's routines for a strip."""
    operation, method, dtype = variant.operation, variant.method, np.dtype(variant.dtype)
    transposed, derivative = operation.is_adjoint, operation.is_derivative
    is_finite |= storage.source.kind in "iu" and storage.target.kind in "iu"
    continues, colours = variant.continues, 0
    if (channels := variant.channels) > 1 and storage.source == storage.target == np.uint8:
        colours, word = channels, np.dtype(f"V{channels}")
        storage = Storage(word, word, True)
    elif channels > 1:
        dtype, source, target = (np.dtype((each, channels)) for each in (dtype, *storage[:2]))
        storage = Storage(source, target, True)
    adjoint: Staged = scatter_atomically if atomic else scatter_and_fold if continues else scatter
    pixel = np.dtype(np.uint32) if colours else dtype
    mover = Operator("nearest", False, pixel, continues=continues, slides=slides)
    kinds = (cast(ArgumentKind, Work._make((*storage.kinds, *GEOMETRY, pixel, WORD))),)
    operator = Operator(method, derivative, dtype, group, continues, colours, slides, is_finite)
    operator = mover if method == "nearest" else operator
    links = {"work_on": _routine(adjoint if transposed else gather, kinds, operator)}
    if not (atomic or derivative or method in BASES or (continues and transposed)):
        links["move"] = _routine(gather, kinds, mover)
    schedule = Schedule(transposed, derivative, atomic, group, "move" in links, continues)
    return kernel_of(run_tasks, (*storage.kinds, POSES, pixel, FLAG, WORD), schedule, **links)


@cache
def interleaved_kernel(variant: Variant, storage: Storage, lanes: int) -> Kernel:
    operator = Operator(variant.method, False, np.dtype(variant.dtype), continues=variant.continues)
    kinds = *storage.kinds, POSES, ArrayKind(operator.dtype, 1, True), FLAG, WORD
    return kernel_of(interleaved, kinds, operator, variant.operation.is_adjoint, lanes)


@cache
def rates_kernel(variant: Variant, group: int) -> Kernel:
    images = ArrayKind(np.dtype(variant.dtype), 3)
    operator = Operator(variant.method, True, images.dtype, group, variant.continues)
    kinds = images, images, POSES, ArrayKind(WORD, 2), ArrayKind(DOUBLE, 3), WORD
    return kernel_of(sum_rates, kinds, operator)


def folding_kernel(dtype: np.dtype) -> Kernel:
    return kernel_of(fold, (ArrayKind(dtype, 3), ArrayKind(WORD, 2), ArrayKind(dtype, 3), WORD))


@cache
def filter_kernel(method: str, dtype: np.dtype, storage: Storage) -> Kernel:
    return kernel_of(filter_tile, (*storage.kinds, WORD, dtype, FLAG, WORD), method, dtype)


def sinogram_kernel(transposed: bool, copies: int) -> Kernel:
    images = ArrayKind(np.dtype(np.float32), 3)
    if transposed:
        return kernel_of(sinograms.back_project, (images, images, POSES, FLAG), copies)
    kinds = images._replace(is_contiguous=True), images, POSES
    return kernel_of(sinograms.project, kinds, copies)


def smearing_kernel(storage: Storage) -> Kernel:
    return kernel_of(smear, (ArrayKind(storage.source, 3, True), storage.kinds[1], POSES, FLAG))


@cache
def transposing_kernel(dtype: np.dtype) -> Kernel:
    return kernel_of(transpose, (ArrayKind(dtype, 3, True), ArrayKind(dtype, 3, True), FLAG))


def adding_kernel(dtype: np.dtype) -> Kernel:
    return kernel_of(add_at, (ArrayKind(dtype, 1), ArrayKind(WORD, 1), ArrayKind(dtype, 1)))


def serving_address() -> int:
    """The address of the routine that a helper thread runs."""
    return _routine(team.serve, (WORD,))


@cache
def kernel_of(
    body: Staged, kinds: tuple[ArgumentKind, ...], *settings: Hashable, **links: int
) -> Kernel:
    """The built-in function for the staged `body(*settings, task, *arguments)`."""
    links |= {name: id(each) for name, each in calls.OBJECTS.items()}
    links["share_out"] = _routine(team.share_out, (WORD,) * 5)
    write = partial(calls.write_builtin, partial(body, *settings), kinds)
    return calls.builtin_at(native.load(_label(body, kinds, settings), write, links))


@cache
def _routine(body: Staged, kinds: tuple[ArgumentKind, ...], *settings: Hashable) -> int:
    """The address of the routine for the staged `body(*settings, *arguments)`."""
    write = partial(calls.write_routine, partial(body, *settings), kinds)
    return native.load(_label(body, kinds, settings), write, {})


def _label(body: Staged, *details: object) -> str:
    return f"{body.__module__}.{body.__name__}{details}"
