# Each target installs its dependencies into .venv. Pass options as in: make serve ARGS="--port 9000"
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock

.PHONY: serve test test-quick lint bench soak gpu-check lock

serve: .venv/runtime
	exec $(BIN)/sigmaserve serve $(ARGS)

# xdist would start files with few tests last, and those are the slowest.
test: .venv/dev .venv/node
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" --ignore tests/integration $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

soak: .venv/dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

# ARGS=--full adds the long benchmarks, and ARGS="--only STAGE..." selects stages.
# SYSTEM_TORCH=1 uses the torch and other packages of $(PYTHON) instead of .venv, and downloads only absent ones.
ifeq ($(SYSTEM_TORCH),1)
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --install-missing $(ARGS)
else
gpu-check: .venv/dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)
endif

# OpenAI's Node client, for one integration test. Without npm, that test is skipped.
.venv/node: | $(BIN)/python
	! command -v npm >/dev/null || npm install --silent --no-audit --no-fund --prefix $@ openai@7.83.0

# Pins the versions installed in .venv, except platform-specific packages.
lock:
	echo "# The versions that were tested, as pip constraints. Written by: make lock" > requirements.lock
	$(BIN)/python -m pip freeze --exclude-editable | grep -Eiv '^(nvidia|cuda|triton)' | sed 's/+.*//' >> requirements.lock

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit('Python 3.11 or newer is required: make PYTHON=...' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv

# On Linux, PyPI's torch depends on gigabytes of CUDA libraries, so a machine without a GPU gets the CPU build.
.venv/runtime: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes"
	nvidia-smi -L >/dev/null 2>&1 || $(PIP) --no-deps --retries 1 --find-links https://download.pytorch.org/whl/cpu/torch/ torch
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/runtime
	$(PIP) --editable '.[dev]'
	touch $@
