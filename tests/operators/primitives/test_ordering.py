import numpy as np
import pytest

from opswitch.operators.primitives.ordering import top_positions
from tests.support import normal


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_a_few_of_many_are_those_that_sorting_all_puts_first(dtype, largest):
    data = (normal(1400, 3) * 9).round().astype(dtype)
    for _ in range(1 + (dtype == "float32")):
        everything = top_positions(data, k=1400, axis=0, largest=largest)
        for k in (1, 5, 100):
            few = top_positions(data, k=k, axis=0, largest=largest)
            np.testing.assert_array_equal(few, everything[:k], strict=True)
        data[::50] = np.nan if dtype == "float32" else 0
