PYTHON ?= python3
BIN := .venv/bin
# The slow half of the tests: every kernel against the contract and the usual faults, and the GPUs' programs.
KERNEL_TESTS := tests/conformance tests/faults tests/cuda_backend tests/opencl tests/lab \
	tests/contractions/test_cuda.py tests/grouped/test_cuda.py tests/quantized/test_cuda.py

.PHONY: demo test lint test-kernels test-neon test-newest-triton

demo: .venv/base
	$(BIN)/anymul demo

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(KERNEL_TESTS))

test-kernels: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS)

# The NEON kernels, under QEMU. It needs Debian with qemu-user-static. NEON_TESTS=tests/cpu runs them all.
NEON_TESTS ?= tests/cpu/test_neon.py
test-neon: .venv/arm64/launcher/python
	PYTHONPATH=src:. NATIVE_PYTHON=$(CURDIR)/$(BIN)/python PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$< -m pytest -p tests.cpu.cross_compiling --override-ini addopts= $(NEON_TESTS)

# PyTorch pins its own Triton, so the kernels must compile under any release from 3.6.0 on.
test-newest-triton: | $(BIN)/pip
	$(PYTHON) -m venv .venv/newest-triton
	.venv/newest-triton/bin/pip install --quiet --upgrade ".[cuda]" triton hypothesis pytest pytest-xdist
	.venv/newest-triton/bin/pytest --numprocesses 2 --dist worksteal --thorough tests/cuda_backend/test_*_programs.py tests/cuda_backend/test_toolchain.py

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo takes the CUDA back end too where there is an NVIDIA driver.
.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(shell command -v nvidia-smi),[cuda])"
	touch $@

.venv/arm64/launcher/python: tools/arm64.sh pyproject.toml | .venv/base
	tools/arm64.sh .venv/arm64

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/base
