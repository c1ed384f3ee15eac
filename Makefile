# `make run` and `make test` do all of their own set-up. Any of these can be given on the command
# line, as in `make test TORCH=torch==2.11.0 ARGS='-k notebook'`.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?=

SAMPLE_SCREENSHOTS := first-screen conditions claims crib-sheet mutant
BIN := $(VENV)/bin
# Work stealing gives each worker a run of neighbouring tests, so few module fixtures are built
# twice, and an idle worker takes half of what another has left, so no long file holds up the end.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist worksteal -ra
PIP := $(BIN)/python -m pip install --disable-pip-version-check --progress-bar off
# Named after what was asked for, so that only a real change installs again.
WANTED := $(firstword $(shell { echo '$(TORCH)'; cat pyproject.toml; } | cksum))
INSTALLED := $(VENV)/.installed-$(WANTED)

.PHONY: cuda run test test-all lint mutants sample dev browser compiler

run: $(INSTALLED)
	$(BIN)/python -m buglab run $(ARGS)

test: dev browser
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: dev browser compiler
	$(PYTEST) $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing. It takes PYTHON if that is given or an environment is active, or else VENV's.
# As in `make cuda PARTS='tests fp16'`, or `make cuda ARGS=--stand-in` where there is no GPU.
CHOSEN := $(VIRTUAL_ENV)$(CONDA_PREFIX)$(filter-out file,$(origin PYTHON))
cuda:
	$(or $(if $(CHOSEN),,$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.cuda $(if $(PARTS),--parts $(PARTS)) $(ARGS)

# After a change to a reference loop, a rule or the catalogue. Read the diff before you commit it.
mutants: $(INSTALLED)
	$(BIN)/python tests/test_docs.py
	$(BIN)/python -m buglab mutants --out mutants
	$(BIN)/python -m buglab run --all --write-verdicts mutants/verdicts.csv $(ARGS)

# The committed summary and screenshots, from a default run.
sample: dev browser
	$(BIN)/python -m buglab run --out reports/latest $(ARGS)
	$(BIN)/python benchmarks/report_page.py reports/latest/report.html --repeats 0 \
		--screenshots reports/latest/screenshots
	cp reports/latest/summary.md $(SAMPLE_SCREENSHOTS:%=reports/latest/screenshots/%.png) reports/sample/

dev: $(INSTALLED)-dev

browser: dev
	@if { command -v chromium || command -v chromium-browser; } >/dev/null; then :; \
	elif $(BIN)/python -m playwright install chromium; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends chromium; \
	else \
		echo "The report's tests need Chromium. Install it, so that 'chromium' is on PATH." >&2; \
		exit 1; \
	fi

# For the stand-in device.
compiler:
	@if command -v g++ >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++; \
	else \
		echo "The tests in tests/stand_in need a C++20 compiler. Install g++." >&2; \
		exit 1; \
	fi

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "set PYTHON to 3.11 or later")'
	$(PYTHON) -m venv $(VENV)

# torch comes first, or the project's range of versions would choose the newest.
$(INSTALLED): | $(BIN)/python
	rm -f $(VENV)/.installed-*
	$(PIP) $(TORCH:%='%')
	$(PIP) --editable .
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(PIP) --editable '.[dev]'
	touch $@
