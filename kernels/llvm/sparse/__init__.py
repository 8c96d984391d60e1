"""The kernels of large CSR arrays."""
