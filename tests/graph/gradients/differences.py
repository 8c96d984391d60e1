"""First and second derivatives of a plain function by finite differences, and ours to compare."""

import numpy as np

import opswitch as osw


class NotSmooth(Exception):
    """Two step sizes disagree, so a kink or a jump is within reach."""


def directions(arrays, seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.uniform(-1, 1, np.shape(each))) for each in arrays]


def inner(left, right):
    return sum(np.sum(a * b) for a, b in zip(left, right, strict=True))


def gradient_of(fn, count):
    """The value of `fn`, and its gradients in the first `count` arguments."""
    return osw.value_and_grad(fn, argnums=tuple(range(count)))


def curvature_of(fn, weights):
    """A weighted sum of the gradient and its gradient, the Hessian times `weights`."""
    first = gradient_of(fn, len(weights))
    return gradient_of(lambda *given: inner(weights, first(*given)[1]), len(weights))


class Differences:
    """`make()` gives fresh arguments, since `fn` may write them. The first `count` are varied."""

    def __init__(self, fn, make, count):
        self.fn, self.make, self.count = fn, make, count
        self.arrays = make()[:count]
        self.value = fn(*make())

    def _at(self, step, direction):
        arguments = self.make()
        # In place, because the layout decides whether a reshape is a view.
        for array, change in zip(arguments[: self.count], direction, strict=True):
            array += step * change
        return self.fn(*arguments)

    def _settled(self, estimate, step, tolerance):
        fine, coarse = estimate(step), estimate(2 * step)
        if not abs(fine - coarse) <= tolerance * (1 + abs(fine) + abs(self.value)):
            raise NotSmooth(f"finite differences give {fine} and {coarse}")
        return (4 * fine - coarse) / 3

    def slope(self, direction):
        def estimate(step):
            return (self._at(step, direction) - self._at(-step, direction)) / (2 * step)

        return self._settled(estimate, 2e-6, 1e-7)

    def gradient(self):
        unit = [np.zeros(each.shape) for each in self.arrays]
        found = [np.zeros(each.shape) for each in self.arrays]
        for part, result in zip(unit, found, strict=True):
            for index in np.ndindex(part.shape):
                part[index] = 1
                result[index] = self.slope(unit)
                part[index] = 0
        return found

    def curvature(self, left, right):
        """The Hessian between two directions."""
        plus = [a + b for a, b in zip(left, right, strict=True)]
        minus = [a - b for a, b in zip(left, right, strict=True)]

        def estimate(step):
            along = self._at(step, plus) + self._at(-step, plus)
            across = self._at(step, minus) + self._at(-step, minus)
            return (along - across) / (4 * step**2)

        return self._settled(estimate, 1e-4, 1e-5)

    def assert_near(self, found, expected, tolerance):
        """The rounding error of a difference grows with the value of the function."""
        assert np.shape(found) == np.shape(expected)
        assert found.dtype == np.float64
        scale = 1 + abs(self.value) + np.abs(expected).max(initial=0)
        np.testing.assert_allclose(found, expected, 0, tolerance * scale, equal_nan=False)
