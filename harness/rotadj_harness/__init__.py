"""Checks and benchmarks for rotations, and for any kernel, operator or gradient.

PYTEST_DONT_REWRITE, since it may be imported before pytest is.
"""

from rotadj_harness._commands.check.suite import law_tests, reproduce
from rotadj_harness._kernels.declaration import Input, kernel
from rotadj_harness._kernels.gradients import check_gradient
from rotadj_harness._kernels.operators import check_operator
from rotadj_harness._kernels.report import Finding, Report

__all__ = ["Input", "kernel", "law_tests", "reproduce"]
__all__ += ["Finding", "Report", "check_gradient", "check_operator"]
