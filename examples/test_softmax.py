"""A suite of GPU tests that needs no GPU: pytest --virtual-gpu examples/test_softmax.py"""

import torch
from softmax import softmax

from rotadj_harness import law_tests

test_laws = law_tests(softmax, dtypes=("float32",), quick=True)


def test_rows_sum_to_one():
    rows = softmax(torch.randn(8, 100, device="cuda"))
    torch.testing.assert_close(rows.sum(-1), torch.ones(8, device="cuda"))
