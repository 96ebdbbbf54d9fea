# make run ARGS="-m model.gguf"    serve
# make test                        run the tests
# make test-sanitized              run the kernels' tests under AddressSanitizer and UBSan
# make dist                        build a wheel and an sdist
# make check                       run ruff, mypy and import-linter, and compile with -Werror
PYTHON ?= python3
BIN := .venv/bin
KERNEL_SOURCES := $(wildcard worker/backend/kernels/*.cpp worker/backend/kernels/*.h worker/backend/kernels/tiles/*.h worker/backend/kernels/build.py)

.PHONY: run test test-sanitized dist check setup redis

run: setup
	@exec $(BIN)/paceline up $(ARGS)

test: .venv/dev.installed redis
	@sh scripts/ensure-test-tools.sh .venv
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Python does not link the sanitizers' runtime, or the C++ library whose exceptions they intercept.
test-sanitized: .venv/dev.installed
	trap '$(BIN)/python worker/backend/kernels/build.py' EXIT; trap 'exit 130' INT TERM; \
	$(BIN)/python worker/backend/kernels/build.py -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all && \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest --capture=sys \
	    tests/worker/backend/kernels/test_products.py tests/worker/backend/kernels/test_attention.py $(ARGS)

dist: .venv/dev.installed
	$(BIN)/python -m build

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	[ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/python worker/backend/kernels/build.py -Werror

setup: .venv/base.installed redis

redis: .venv/base.installed
	@sh scripts/ensure-redis.sh .venv

.venv/base.installed: pyproject.toml constraints.txt scripts/llama-build.cmake $(KERNEL_SOURCES)
	@sh scripts/install.sh "$(PYTHON)" .venv
	@touch $@

.venv/dev.installed: .venv/base.installed
	@echo "==> Installing the test tools (under a minute)"
	@$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
