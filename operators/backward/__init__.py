"""The backward twins of the operators that oneDNN serves, and the gradients that call them."""

from opswitch.operators.backward.add import backward_add

__all__ = ["backward_add"]
