import pytest


@pytest.fixture(autouse=True)
def _compiling(own_kernels):
    """Compiling is part of what must work in these processes and threads."""
