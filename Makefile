PYTHON ?= python3
BIN := .venv/bin
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

# What runs on other versions too: all but the tooling, and the adapters with heavy frameworks.
CORE_TESTS := tests $(addprefix --ignore=tests/,benchmarks test_gpu_check.py test_notebooks.py \
	integrations/ray integrations/torchrl)

# The wheel and a git URL, installed on the oldest Python and the newest, with the torch that pip picks.
INSTALLS := test-install-3.10 test-install-3.15

.PHONY: demo docs test test-slow test-oldest test-py313 $(INSTALLS) bench study notebooks \
	rerun-notebooks gpu-check

demo: .venv/with-cleanrl
	$(BIN)/python integrations/cleanrl/dqn.py

docs: .venv/with-docs
	$(BIN)/mkdocs build
	@echo "Open site/index.html, or run $(BIN)/mkdocs serve to have search too."

test: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mkdocs build
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: .venv/with-dev-slow test-oldest test-py313 $(INSTALLS)
	$(BIN)/pytest -m slow

$(INSTALLS): test-install-%: .venv/with-dev-slow .venv-python%/bin/python
	INSTALL_PYTHON="$(CURDIR)/.venv-python$*/bin/python" \
		$(BIN)/pytest -m slow tests/test_install.py -k "not extra and not cures"

test-oldest test-py313: test-%: .venv-%/installed
	.venv-$*/bin/python -m pytest -n 2 --dist loadgroup $(CORE_TESTS)

bench: .venv/with-bench
	$(BIN)/python -m benchmarks

study: .venv/with-study
	$(BIN)/python -m benchmarks.study

notebooks: .venv/with-notebooks
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.default_url=/lab/tree/notebooks/tour.ipynb $(JUPYTER_FLAGS)

rerun-notebooks: .venv/with-notebooks
	$(BIN)/python -m benchmarks.notebooks

gpu-check: .venv/with-gpu-check .venv/with-sb3 .venv/with-torchrl
	$(BIN)/python scripts/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# An environment with Python $(2) and torch $(3). conda-forge's torch for the CPU is gigabytes
# smaller than PyPI's, so it is used where there is a conda.
environment = $(if $(CONDA),\
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/$(1)" --override-channels \
		--channel conda-forge python=$(2) "pytorch=$(3)=cpu_generic*" $(4) pip,\
	python$(2) -m venv $(1) && $(1)/bin/python -m pip install --quiet "torch==$(3)")

.venv-oldest/bin/python:
	$(call environment,.venv-oldest,3.10,2.4.0,numpy=1.24)

.venv-py313/bin/python:
	$(call environment,.venv-py313,3.13,2.10.0)

.PRECIOUS: .venv-python%/bin/python
.venv-python%/bin/python:
	$(if $(CONDA),$(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv-python$*" \
		--override-channels --channel conda-forge python=$*,python$* -m venv .venv-python$*)

.venv-oldest/installed: PINS := --requirement tests/requirements-oldest.txt
.venv-oldest/installed: tests/requirements-oldest.txt

.PRECIOUS: .venv-%/installed
.venv-%/installed: pyproject.toml | .venv-%/bin/python
	$(@D)/bin/python -m pip install --quiet $(PINS) --editable ".[cleanrl,sb3,gpu-check]" sb3-contrib
	touch $@
