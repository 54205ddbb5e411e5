# Ray and onnxruntime have no build for a later Python than that of .python-version. All else runs on any from 3.12.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
INSTALLER ?= $(BIN)/pip install
# The GPU targets use .venv if it is there, and otherwise the machine's own Python, which needs no network.
AS_IS = $$(command -v $(BIN)/python || echo $(PYTHON))
EXTRAS := dev,docs,sweep$(if $(filter Linux,$(shell uname -s)),$(shell echo ,dali))

.PHONY: train test test-quick lint docs test-tools gpu-check gpu-dry-run gpu-accuracy

train: .venv/.installed
	$(BIN)/fastda train --method coda_bn --amp $(ARGS)

test: .venv/.developing
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-quick: .venv/.developing
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerates the pages' tables from the settings' declarations and bench/results, then builds site/.
docs: .venv/.developing
	$(BIN)/cog -r -P -I . --verbosity 1 README.md docs/*.md
	$(BIN)/zensical build --clean --strict

# Installs only if that Python lacks what the tests need, as after `make train`.
test-tools:
	@$(AS_IS) -c "import hypothesis, pytest, timm, torch, xdist" 2>/dev/null || \
		{ $(MAKE) .venv/.installed && $(BIN)/pip install -e ".[dev]"; }

gpu-check: test-tools
	$(AS_IS) -m bench.gpu.check $(ARGS)

gpu-dry-run: test-tools
	$(AS_IS) -m bench.gpu.dry_run $(DRIVER) $(ARGS)

gpu-accuracy:
	$(AS_IS) -m bench.accuracy.papers $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALLER) -e .
	touch $@

.venv/.developing: .venv/.installed
	$(INSTALLER) -e ".[$(EXTRAS)]"
	touch $@
