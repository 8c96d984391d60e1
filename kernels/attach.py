"""Importing this attaches every built-in kernel. No native library loads until one is needed."""

import importlib
import pkgutil

from opswitch import kernels

for _module in pkgutil.walk_packages(kernels.__path__, "opswitch.kernels."):
    importlib.import_module(_module.name)
