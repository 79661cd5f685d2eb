"""The harness's `Definition`, with the two functions that only the tests judge by it."""

import numpy as np

from rotadj_harness._rotation import definition


class Definition(definition.Definition):
    def rotate_dangle(self, x):
        (rows, columns), (row_slopes, column_slopes) = self._axes(), self._axes(derivative=1)
        down, across = (self.positions() - self._center()[:, None]).reshape(2, *self.output_sides)
        by_row = self._sample(x, row_slopes, columns)
        return across * by_row - down * self._sample(x, rows, column_slopes)

    def project_adjoint(self, y):
        rays = self._rays()
        return rays.rotate_adjoint(np.broadcast_to(y, rays.output_sides))
