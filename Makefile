PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench notebooks rerun-notebooks gpu-check

demo: .venv/with-cleanrl
	$(BIN)/python integrations/cleanrl/dqn.py

test: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadgroup

test-slow: .venv/with-dev-slow
	$(BIN)/pytest -m slow

bench: .venv/with-bench
	$(BIN)/python -m benchmarks

notebooks: .venv/with-notebooks
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.default_url=/lab/tree/notebooks/tour.ipynb $(JUPYTER_FLAGS)

rerun-notebooks: .venv/with-notebooks
	$(BIN)/python -m benchmarks.notebooks

gpu-check: .venv/with-gpu-check
	$(BIN)/python scripts/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
