"""The backward twins of softmax and log_softmax."""

from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.backward import parts
from opswitch.operators.softmax import Temperature, log_softmax, softmax, softmax_shape, total_along
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor


@operator(name="_backward_softmax")
@checks.quiet
def backward_softmax(
    out_grad: Tensor, output: Tensor, *, axis: int = -1, temperature: Temperature | None = None
) -> Tensor:
    """The gradient of the data from which softmax made `output`."""
    dy, y = checks.as_float(out_grad), checks.as_float(output)
    return parts.as_gradient(y * (dy - total_along(dy * y, axis)) / (temperature or 1), output)


@operator(name="_backward_log_softmax")
@checks.quiet
def backward_log_softmax(
    out_grad: Tensor, output: Tensor, *, axis: int = -1, temperature: Temperature | None = None
) -> Tensor:
    """The gradient of the data from which log_softmax made `output`."""
    dy, y = checks.as_float(out_grad), checks.as_float(output)
    return parts.as_gradient((dy - np.exp(y) * total_along(dy, axis)) / (temperature or 1), output)


def _shape(out_grad: Spec, output: Spec, **attrs: Any) -> Spec:
    checks.numbers(output=output)
    parts.check_out_grad(out_grad, output)
    return softmax_shape(output, **attrs)


softmax.gradient(lambda dy, y, data, **attrs: (backward_softmax(dy, y, **attrs),))
log_softmax.gradient(lambda dy, y, data, **attrs: (backward_log_softmax(dy, y, **attrs),))
for _op, _range in ((backward_softmax, (0, 1)), (backward_log_softmax, (-3, 0))):
    _op.infer_shape(_shape)
    _op.infer_storage(onednn_rule())
    _op.add_samples(
        Sample((3, 7), Uniform((3, 7), *_range)),
        Sample((2, 5, 3), Uniform((2, 5, 3), *_range), axis=1, temperature=2.0),
    )
