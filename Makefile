# Each target sets up what it needs in a virtual environment. Only make and Python 3.11+ must exist.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
# MXNet 1.9.1 needs NumPy 1.23, which has no builds past Python 3.11.
MXNET_PYTHON ?= $(PYTHON)
MXNET_VENV ?= .venv-mxnet

FOLDERS := api runtime storage registry dispatch operators kernels graph formats
# A strict editable install links each file, so it is redone whenever the list of files changes.
FILES := $(shell find $(FOLDERS) -name '*.py' | sort | cksum | cut -d' ' -f1)

.PHONY: demo test test-full test-peers lint bench

demo: $(VENV)/with-demo.$(FILES)
	$(VENV)/bin/python -m examples.demo $(if $(PHOTO),"$(PHOTO)")

# Idle BLAS threads would spin against the other worker, and the tests' many subprocesses start
# twice as fast from cached bytecode.
test test-full: $(VENV)/with-test.$(FILES)
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(VENV)/bin/python -m pytest -m "not peers" --numprocesses=2 --dist=worksteal \
		$(if $(filter test-full,$@),--full) $(ARGS)

test-peers: $(VENV)/with-test,peers.$(FILES)
	$(VENV)/bin/python -m pytest -m peers --full $(ARGS)

lint: $(VENV)/with-test,lint.$(FILES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

# The two OpenBLAS variables, which some machines set, would slow NumPy and flatter us.
bench: $(MXNET_VENV)/with-mxnet
	$(MAKE) VENV=$(BENCH_VENV) $(BENCH_VENV)/with-demo,peers,bench.$(FILES)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE \
		MXNET_PYTHON=$(MXNET_VENV)/bin/python $(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%.$(FILES): pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[$*]" --config-settings editable_mode=strict
	rm -f $(filter-out %.$(FILES),$(wildcard $(VENV)/with-*))
	touch $@

$(MXNET_VENV)/with-mxnet:
	$(MXNET_PYTHON) -m venv $(MXNET_VENV)
	$(MXNET_VENV)/bin/pip install --quiet mxnet==1.9.1 "numpy==1.23.*"
	touch $@
