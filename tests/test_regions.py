"""Finding the elements that a value depends on, and naming a set of them."""

import numpy as np
import pytest

from rotadj_harness._core.regions import pattern, sliced, support


def mask_of(*indices, shape=(6, 200)):
    mask = np.zeros(shape, bool)
    for each in indices:
        mask[each] = True
    return mask


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        ([], "nothing of `x`"),
        ([np.s_[2, 3:190]], "`x[2, 3:190]`"),
        ([np.s_[1:6:2, 7]], "`x[1:6:2, 7]`"),
        ([np.s_[0, 9], np.s_[1, :9]], "`x[0, 9]`, `x[1, 0:9]`"),
        ([(range(6), range(6))], "`x[0, 0]`, `x[1, 1]`, `x[2, 2]` and more, 6 in all"),
    ],
)
def test_a_set_is_found_by_group_tests_and_named(indices, words):
    mask = mask_of(*indices)
    found = support(lambda part: (part & mask).any(), np.ones_like(mask))
    assert (sliced("x", found), (found == mask).all()) == (words, True)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (np.s_[:, -1], "6 of 1200 are wrong: the last column"),
        (np.s_[1:], "1000 of 1200 are wrong: every row but the first"),
        (np.s_[2:4, 128:], "144 of 1200 are wrong: `[2:4, 128:200]`"),
    ],
)
def test_the_pattern_of_wrong_elements(index, words):
    assert pattern(mask_of(index)) == words
