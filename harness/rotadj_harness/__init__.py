"""Checks and benchmarks for rotation kernels, and checks for any operator or gradient."""

from rotadj_harness._commands.suite import law_tests, reproduce
from rotadj_harness._kernels.gradients import check_gradient
from rotadj_harness._kernels.operators import check_operator
from rotadj_harness._kernels.report import Finding, Report

__all__ = ["Finding", "Report", "check_gradient", "check_operator", "law_tests", "reproduce"]
