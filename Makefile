PYTHON ?= python3
BIN := .venv/bin
# Two test processes with one thread each run faster than one with two.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# The release of torch that the figures were measured with. Where it has no wheel, pip picks another.
TORCH ?= torch==2.13.0
INSTALL ?= $(BIN)/pip install -q

.PHONY: demo demo-drl test lint docs examples figures

demo: .venv/.base
	$(BIN)/python -m evaluation.demo

demo-drl: .venv/.drl
	$(BIN)/python -m evaluation.sequences.demo

test: .venv/.dev
	$(ONE_THREAD) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

# Runs the examples on the PAGES, by default all, and writes their output and plots into the docs.
examples: .venv/.dev
	MPLBACKEND=Agg $(BIN)/python tests/pages.py $(PAGES)

# Runs the benchmarks on the public data in DATA, and writes their tables into the docs.
figures: .venv/.dev
	$(BIN)/python benchmarks/_tables.py $(DATA) $(SCRIPTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.drl: pyproject.toml | $(BIN)/python
	-$(BIN)/pip install -q --only-binary torch '$(TORCH)'
	$(INSTALL) -e '.[drl]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	-$(BIN)/pip install -q --only-binary torch '$(TORCH)'
	$(INSTALL) -e '.[dev]'
	touch $@
