PYTHON ?= python3
# Paths stay relative, or go through the shell's $PWD: make cannot hold one with a space.
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PACKAGES := $(patsubst %/__init__.py,%,$(wildcard */__init__.py))

OWN_MINIO := .tools/minio/bin/minio
NEEDED_MINIO := $(if $(MINIO),,$(OWN_MINIO))
WITH_MINIO := TEST_MINIO="$(or $(MINIO),$$PWD/$(OWN_MINIO))"

.PHONY: demo test test-frameworks test-trainers test-gpu test-demo test-service test-s3 test-minio test-install conformance sweep faults fuzz lint format docs bench

# At a fixed commit, so that a new one on the Hub cannot change or break it.
demo: .venv/installed
	$(BIN)/ckptflow convert HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac out/smol --layers 4 --to megatron --tp 3

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-frameworks: .venv/installed-megatron
	$(BIN)/pytest -m frameworks

test-trainers: .venv/installed-dev
	$(BIN)/pytest -m trainers

test-gpu: .venv/installed-megatron
	$(BIN)/pytest -m gpu

test-demo: .venv/installed-megatron
	$(BIN)/pytest -m hub

test-s3: .venv/installed-dev
	$(BIN)/pytest -m s3

test-minio: .venv/installed-dev $(NEEDED_MINIO)
	$(WITH_MINIO) $(BIN)/pytest -m s3

faults: .venv/installed-dev
	$(BIN)/pytest -m faults

fuzz: .venv/installed-dev
	FUZZ_EXAMPLES=$(or $(FUZZ_EXAMPLES),4000) $(BIN)/pytest --numprocesses auto tests/fuzz

test-service: .venv/installed-dev
	$(BIN)/pytest -m service

conformance: .venv/installed-megatron
	$(BIN)/pytest -m conformance

sweep: .venv/installed-dev
	$(BIN)/pytest -m sweep

test-install: .venv/installed-dev
	$(BIN)/pytest -m install

# mypy and import-linter need the package in a folder of its own name.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$$PWD" "$$links/ckptflow" && cd "$$links" && \
	ckptflow/$(BIN)/mypy --config-file ckptflow/pyproject.toml --cache-dir "$$OLDPWD/.mypy_cache" \
		-m ckptflow -m ckptflow.__main__ $(PACKAGES:%=-p ckptflow.%) && \
	PYTHONPATH="$$links" ckptflow/$(BIN)/lint-imports --no-cache ckptflow/pyproject.toml

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -m support.generated_tables

bench: .venv/installed-dev $(NEEDED_MINIO)
	$(WITH_MINIO) PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(BENCH_OPTIONS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ckptflow needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@

.venv/installed-megatron: .venv/installed-dev
	$(INSTALL) ".[megatron]"
	touch $@

$(OWN_MINIO):
	micromamba create --yes --quiet --prefix "$$PWD/.tools/minio" --channel conda-forge minio-server
