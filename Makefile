# make run ARGS="-m model.gguf"    serve
# make test                        run all tests
# make test-quick                  run the unit tests that need no model or browser
# make test-convert                run llama.cpp's converter, after installing PyTorch for it
# make test-sanitized              run the kernels' tests under AddressSanitizer and UBSan
# make llama-server                build llama-server, for `paceline check` to compare with
# make bundle                      pack `paceline check` for a machine with no network
# make dist                        build a wheel and an sdist
# make check                       run ruff, mypy and import-linter, and compile with -Werror
PYTHON ?= python3
BIN := .venv/bin
KERNEL_SOURCES := $(wildcard worker/backend/kernels/*.cpp worker/backend/kernels/*.h worker/backend/kernels/tiles/*.h worker/backend/kernels/build.py)

.PHONY: run test test-quick test-sanitized dist check setup llama llama-server bundle redis

run: setup
	@exec $(BIN)/paceline up $(ARGS)

# The tests start hundreds of Python processes, and each would compile its modules again.
test test-quick: export PYTHONDONTWRITEBYTECODE =

# Four processes keep two cores busy, because many tests wait for a lease or a deadline to pass.
test: .venv/dev.installed redis
	@sh scripts/ensure-test-tools.sh .venv
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv/dev.installed redis
	$(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal \
	    -m "not (model or browser or slow)" $(addprefix tests/,common gateway paceline worker) $(ARGS)

.PHONY: test-convert
test-convert: .venv/dev.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[convert]'
	$(BIN)/pytest --timeout 600 tests/convert_extra $(ARGS)

# LD_PRELOAD loads what Python does not link: the sanitizers' runtime, and the C++ library whose
# exceptions it intercepts. The trap puts the ordinary build back.
test-sanitized: .venv/dev.installed
	trap '$(BIN)/python worker/backend/kernels/build.py' EXIT; trap 'exit 130' INT TERM; \
	$(BIN)/python worker/backend/kernels/build.py -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all && \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest --capture=sys \
	    $(addprefix tests/worker/backend/kernels/test_,products.py half_products.py attention.py) $(ARGS)

dist: .venv/dev.installed
	$(BIN)/python -m build

bundle: .venv/base.installed
	$(BIN)/python scripts/bundle.py dist/paceline-check.tar.xz

llama-server: llama
	@sh scripts/build-llama-server.sh .venv

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	[ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/python worker/backend/kernels/build.py -Werror

setup: .venv/base.installed redis

redis: .venv/base.installed
	@sh scripts/ensure-redis.sh .venv

# This runs every time, since the GPU, its toolkit or CMAKE_ARGS may have changed.
llama:
	@sh scripts/install.sh "$(PYTHON)" .venv

.venv/base.installed: pyproject.toml constraints.txt $(KERNEL_SOURCES) | llama
	@echo "==> Installing Paceline and its packages (about a minute)"
	@$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

.venv/dev.installed: .venv/base.installed
	@echo "==> Installing the test tools (under a minute)"
	@$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
