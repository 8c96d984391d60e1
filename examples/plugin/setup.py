from setuptools import setup

# cffi has no pyproject.toml form of this keyword.
setup(cffi_modules=["build_native.py:builder"])
