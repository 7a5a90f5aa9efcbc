PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench notebooks rerun-notebooks gpu-check

demo: .venv/with-cleanrl .venv/kernels
	$(BIN)/python integrations/cleanrl/dqn.py

test: .venv/with-dev .venv/kernels
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: .venv/with-dev-slow .venv/kernels
	$(BIN)/pytest -m slow

bench: .venv/with-bench .venv/kernels
	$(BIN)/python -m benchmarks

notebooks: .venv/with-notebooks .venv/kernels
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.default_url=/lab/tree/notebooks/tour.ipynb $(JUPYTER_FLAGS)

rerun-notebooks: .venv/with-notebooks .venv/kernels
	$(BIN)/python -m benchmarks.notebooks

gpu-check: .venv/with-gpu-check .venv/kernels
	$(BIN)/python scripts/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# Numba's disk cache does not notice a change to a helper in another file.
.venv/kernels: $(wildcard replaycompact/kernels/*.py replaycompact/kernels/on_numba/*.py) | $(BIN)/python
	rm -rf replaycompact/kernels/on_numba/__pycache__
	touch $@
