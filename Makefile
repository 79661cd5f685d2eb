PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# With no GPU, a benchmark needs less than half of what the tests install.
BENCH_READY := $(if $(wildcard $(READY))$(shell command -v nvidia-smi),$(READY),.venv/bench-ready)
# Each core has a process of its own, so a library's threads must not spin while they wait.
# pytest would rewrite its plugins in every process if it might not save them.
CALM := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
# Nor need glibc give each array's pages back at once, only to fault them in again.
CALM += MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=134217728
PYTEST := $(CALM) $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
STAMP := $(shell date +%Y%m%d-%H%M%S)
OUT ?= results/runs/$(STAMP)

# Options of the command behind a target, as in: make bench ARGS='numba-cpu --input photo.png'
ARGS ?=

# The marks of the tests that `test-all` runs.
SLOW ?= slow or exhaustive

.PHONY: bench test test-host test-emulated test-all lint record gpu gpu-rehearsal

bench: $(BENCH_READY)
	@PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -qq --tb=no -rN tests/benchmarks/test_bench.py --bench="--out $(OUT) $(ARGS)"

test: $(READY)
	@$(MAKE) --no-print-directory -j2 test-host test-emulated

test-host: $(READY)
	$(PYTEST) -m "not (slow or exhaustive)"

# In one process, each kernel compiles once. The output waits, so as not to mix with the others'.
test-emulated: $(READY)
	said=$$($(PYTEST) -m "not (slow or exhaustive)" -n 0 tests/emulated 2>&1); status=$$?; \
	printf '\n%s\n' "$$said"; exit $$status

# What is slow and wide. With `test`, it is the whole suite.
test-all: $(READY)
	$(PYTEST) -m "$(SLOW)"
	$(PYTEST) -m "$(SLOW)" tests/emulated

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Replaces this machine's tables in results/, and the figures that the docs take from them.
record: $(READY)
	$(BIN)/python scripts/record.py $(OUT)

# Uses the Python that is already there, and installs nothing.
gpu:
	PYTHONPATH=impls:harness$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) scripts/gpu.py $(OUT) $(ARGS)

# The steps of `gpu` on the virtual GPU, at small sizes.
gpu-rehearsal: $(READY)
	$(CALM) $(BIN)/python scripts/gpu.py $(OUT) --rehearsal

# Python compiles the few modules that it imports, sooner than pip would compile them all.
.venv/bench-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[peers]' pytest-benchmark
	touch $@

# The tests start hundreds of processes, and each would compile the source if Python may not save it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q impls harness
	touch $@
