"""The property suite: every law, on every registered backend.

`make test` tries the default backend in full, and a few cases on the others. `make test-all` widens
that: all dtypes on the two default backends, and a real and a complex one on the rest.
"""

import pytest

import rotadj
from rotadj_harness import law_tests

DEFAULTS = ["numba-cpu", "cupy"]
ATOMIC = [name for name in rotadj.backends() if name.endswith("-atomic")]
OTHERS = [name for name in rotadj.backends() if name not in DEFAULTS + ATOMIC]

test_on_the_cpu = law_tests("numba-cpu", dtypes=["float32"])
test_a_few_cases = law_tests("cupy", "torch", dtypes=["complex64"], quick=True)

slow = pytest.mark.slow
test_cpu_dtypes = slow(law_tests("numba-cpu", dtypes=("float64", "complex64", "complex128")))
test_gpu_dtypes = slow(law_tests("cupy"))
test_atomic = slow(law_tests(*ATOMIC, dtypes=("complex64", "float64")))
test_other = slow(law_tests(*OTHERS, dtypes=("float32", "complex128")))
