# make reproduce     runs the notebooks; ARGS="mnist --preset cpu" goes to `dyadlib reproduce`
# make lab           opens the first notebook in JupyterLab; ARGS goes to `jupyter lab`
# make test          runs the tests and, at the smoke preset, the notebooks; ARGS goes to pytest
# make test-builds   checks the C++ under sanitizers, under qemu and past 2^31 elements (14 GiB)
# make test-kernels  compiles every Triton kernel in every configuration, with no GPU
# make test-installs installs a wheel, an sdist and a git URL, and tries the oldest torch
# make test-oldest   runs the tests with the oldest supported libraries, and test-newest the newest
# make lint          runs ruff, mypy and the check on the direction of imports
# Each first sets up its environment. Beyond that, only test-installs needs a network.

PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check $(addprefix -c ,$(CONSTRAINTS))

.PHONY: reproduce lab test test-builds test-kernels test-installs test-oldest test-newest lint install

reproduce: $(INSTALLED)
	$(BIN)/dyadlib reproduce $(ARGS)

# Kernels start in notebooks/, so the two folders are made absolute.
lab: .venv/installed-lab
	@for name in DYADLIB_DATA DYADLIB_OUT; do \
		folder=$$(printenv $$name); \
		case "$$folder" in ""|/*|"~"*) ;; *) export "$$name=$$PWD/$$folder" ;; esac; \
	done; \
	PYTHONSTARTUP="$$PWD/scripts/lab_startup.py" JUPYTER_PREFER_ENV_PATH=1 \
		exec $(BIN)/jupyter-lab --ServerApp.root_dir=. \
		--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb $(ARGS)

# Most tests are too small to gain from threads, so each core runs whole files. ARGS="-n 0" undoes that.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --nbval-lax --nbval-current-env \
		-n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-builds: $(INSTALLED)
	$(BIN)/pytest tests/native/test_*.py

test-kernels: $(INSTALLED)
	$(BIN)/pytest tests/triton_backend/full_matrix.py

test-installs: $(INSTALLED)
	$(BIN)/pytest tests/package/full_installs.py $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

test-newest:
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/check_types.py
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS) CMakeLists.txt $(wildcard dyadlib/kernels/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dyadlib needs Python 3.11 or later: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) -e '.[test]'
	touch $@

# The `lab` extra, by name, so that the C++ is not compiled again.
.venv/installed-lab: $(INSTALLED)
	$(PIP_INSTALL) jupyterlab
	touch $@
