PYTHON ?= python3
BIN := .venv/bin
KERNELS := shardkit/kernels/_compiled.abi3.so

.PHONY: bench bench-environments demo lint test test-python test-sanitized

demo: .venv/installed-demo
	$(BIN)/python examples/digits.py

# Tests start many processes, each of which would otherwise compile the package.
unexport PYTHONDONTWRITEBYTECODE

# The slow checks run beside pytest at a low priority, and so take the time that its tests spend waiting.
test: .venv/installed-dev $(KERNELS)
	$(MAKE) --no-print-directory --jobs 3 NICE=nice lint test-sanitized test-python

# ARGS go to pytest.
test-python: .venv/installed-dev $(KERNELS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(NICE) $(BIN)/mypy
	$(BIN)/lint-imports

test-sanitized: .venv/installed-dev
	$(NICE) .ci/check-sanitized $(BIN)/python

# make bench ARGS="--photos DIR --data DIR"; see benchmarks/README.md.
bench: .venv/installed-bench $(KERNELS) bench-environments
	$(BIN)/python -m benchmarks $(ARGS)

bench-environments: .venv-peers/installed .venv-pillow-simd/installed

# The install compiles the kernels only once, and goes on if that fails.
$(KERNELS): setup.py $(wildcard shardkit/kernels/*.[ch] shardkit/kernels/*/*.[ch]) .venv/installed-dev
	SHARDKIT_STRICT_BUILD=1 $(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

# FFCV is compiled, so it comes apart: where it does not build, the other peers still run.
.venv-peers/installed: benchmarks/environments/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints-dev.txt --requirement $<
	-.venv-peers/bin/pip install --quiet --constraint constraints-dev.txt ffcv
	touch $@

.venv-pillow-simd/installed: benchmarks/environments/pillow-simd.sh pyproject.toml
	PYTHON=$(PYTHON) sh $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml constraints-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints-dev.txt --editable ".[$*]" "setuptools>=77"
	touch $@
