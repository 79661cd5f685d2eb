"""The property suite: every law, on every registered backend.

`make test` tries the default backend on all its cases in one dtype, and a few cases on two others.
`make test-all` tries every backend, and all cases on the two default ones. The splines share their
code, so each is tried in one or two dtypes.
"""

import pytest

import rotadj
from rotadj_harness import law_tests
from rotadj_harness._commands.targets import GPU_BACKENDS

TAPPED = "nearest", "bilinear", "bicubic"
UNFILTERED = *TAPPED, "fft"
OTHERS = [name for name in rotadj.backends() if name not in ("numba-cpu", *GPU_BACKENDS)]

test_on_the_cpu = law_tests("numba-cpu", dtypes=["float32"], methods=(*UNFILTERED, "spline3"))
test_a_few_cases = law_tests("cupy", "torch", dtypes=["complex64"], methods=TAPPED, quick=True)

slow = pytest.mark.slow
WIDER = "float64", "complex64", "complex128"
test_cpu_dtypes = slow(law_tests("numba-cpu", dtypes=WIDER, methods=UNFILTERED))
test_cpu_splines = slow(
    law_tests("numba-cpu", dtypes=["complex64"], methods=("spline2", "spline5"))
)
test_other_backends = slow(law_tests(*OTHERS, methods=UNFILTERED, quick=True))
test_other_splines = slow(law_tests(*OTHERS, dtypes=["float64"], methods=["spline4"], quick=True))
test_gpu_splines = slow(
    law_tests(*GPU_BACKENDS, dtypes=["float32"], methods=["spline4"], quick=True)
)
test_on_the_gpu = slow(law_tests("cupy", dtypes=["float32"], methods=["bilinear"]))
test_cupy_dtypes = slow(law_tests("cupy", "cupy-atomic", methods=TAPPED, quick=True))
# Numba compiles slowly. `make gpu-rehearsal` tries its single precision.
test_numba_dtypes = slow(
    law_tests("numba-cuda", "numba-cuda-atomic", dtypes=["complex128"], methods=TAPPED, quick=True)
)
test_numba_bicubic = slow(
    law_tests("numba-cuda", dtypes=["float64"], methods=["bicubic"], quick=True)
)
# All GPU backends share one `fft`, which is slow to emulate.
test_gpu_fft = slow(law_tests("cupy", dtypes=["complex128"], methods=["fft"], quick=True))
