"""The backward twins of the operators that oneDNN serves, and the gradients that call them."""

from opswitch.operators.backward.activation import backward_activation, backward_leaky_relu
from opswitch.operators.backward.add import backward_add
from opswitch.operators.backward.concat import backward_concat
from opswitch.operators.backward.convolution import backward_convolution, backward_deconvolution
from opswitch.operators.backward.fully_connected import backward_fully_connected
from opswitch.operators.backward.normalization import backward_batch_norm, backward_lrn
from opswitch.operators.backward.pooling import backward_pooling
from opswitch.operators.backward.softmax import backward_log_softmax, backward_softmax

__all__ = [
    "backward_activation",
    "backward_add",
    "backward_batch_norm",
    "backward_concat",
    "backward_convolution",
    "backward_deconvolution",
    "backward_fully_connected",
    "backward_leaky_relu",
    "backward_log_softmax",
    "backward_lrn",
    "backward_pooling",
    "backward_softmax",
]
