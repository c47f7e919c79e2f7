# Every target makes .venv if need be. For another interpreter: make PYTHON=python3.12 ...
PYTHON ?= python3
BIN := .venv/bin
# uv installs in seconds. Without compiled bytecode, importing TensorFlow takes three times as long.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# A file's tests stay in one worker, since they share reference runs.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-slow test-all lint install bench drill bytecode

run: .venv/.requirements
	@$(BIN)/python run.py $(ARGS)

test: .venv/.requirements-dev bytecode
	$(PYTEST) -m "not slow" $(ARGS)

# The browser, servers, launchers, several workers, the wheel, a short drill and long variations.
test-slow: .venv/.requirements-dev .venv/mlflow-2/.installed .venv/hub/.installed bytecode
	$(PYTEST) -m slow $(ARGS)

test-all: .venv/.requirements-dev .venv/mlflow-2/.installed .venv/hub/.installed bytecode
	$(PYTEST) $(ARGS)

lint: .venv/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.requirements-dev bytecode
	$(BIN)/python -m benchmarks $(ARGS)

drill: .venv/.requirements-dev bytecode
	$(BIN)/python -m tests.drill $(ARGS)

# As an installer would. Under PYTHONDONTWRITEBYTECODE, every process would compile it all again.
bytecode: | $(BIN)/uv
	@$(BIN)/python -m compileall -q runner data models hydra_plugins

install: .venv/.requirements
	$(INSTALL) --editable .
	@echo "Installed. After 'source .venv/bin/activate', the command is trialrun." >&2

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo "trialrun needs Python 3.11 to 3.13. Try: make PYTHON=python3.12" >&2; exit 2; }
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# An old server to test against. It does not import with the newest SQLAlchemy or setuptools.
.venv/mlflow-2/.installed: | $(BIN)/uv
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	@$(BIN)/uv pip install --quiet --python $(@D)/bin/python 'mlflow==2.22.*' 'sqlalchemy<2.1' 'setuptools<80'
	@touch $@

# The extra `hub`, with its older Keras. Tests put these before the other packages.
.venv/hub/.installed: requirements-hub.txt | $(BIN)/uv
	@rm -rf $(@D)
	@$(INSTALL) --no-deps --target $(@D)/site-packages --requirement $<
	@touch $@

.venv/.requirements-dev: requirements.txt
.venv/.%: %.txt | $(BIN)/uv
	@echo "Installing $< into .venv. The first time, this takes a few minutes." >&2
	@$(INSTALL) --requirement $<
	@touch $@
