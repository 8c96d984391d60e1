"""Assertions about dispatch, and a checker for operators. They need no test framework."""

import opswitch._public  # noqa: F401 - the built-ins, so that their names resolve
from opswitch.registry.samples import Sample, Uniform
from opswitch.testing._assertions import assert_dispatch, assert_no_fallback
from opswitch.testing._checker import check_op

__all__ = ["Sample", "Uniform", "assert_dispatch", "assert_no_fallback", "check_op"]
