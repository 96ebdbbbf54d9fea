# make run ARGS="-m model.gguf"    serve
# make test                        run the tests
# make dist                        build a wheel and an sdist
# make check                       run ruff, mypy and import-linter
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test dist check setup redis

run: setup
	@exec $(BIN)/paceline up $(ARGS)

test: .venv/dev.installed redis
	@sh scripts/ensure-test-tools.sh .venv
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

dist: .venv/dev.installed
	$(BIN)/python -m build

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/base.installed redis

redis: .venv/base.installed
	@sh scripts/ensure-redis.sh .venv

.venv/base.installed: pyproject.toml constraints.txt scripts/llama-build.cmake
	@sh scripts/install.sh "$(PYTHON)" .venv
	@touch $@

.venv/dev.installed: .venv/base.installed
	@echo "==> Installing the test tools (under a minute)"
	@$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
