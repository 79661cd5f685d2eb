"""NumPy in the place of the libraries that CuPy calls, whose kernels are machine code."""

from rotadj_emulator._adapters.stand_ins import blas, fft, linalg, randoms, sorting


def install() -> None:
    for library in (blas, fft, linalg, randoms, sorting):
        library.stand_in()
