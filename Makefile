# Each target sets up what it needs in .venv, with the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
CLANG ?= $(if $(shell command -v clang-19),clang-19,clang)
NIGHTLY_PACKAGES ?= tf-nightly tf-keras-nightly keras-nightly

.PHONY: example test test-nightly sanitize lint docs constraints

example: .venv/has-examples
	.venv/bin/python examples/text_classifier.py

# The first line compiles the kernels, where pytest would hide the progress.
test: .venv/has-dev
	.venv/bin/python -m keras_opt
	.venv/bin/python -m pytest $(PYTEST_FLAGS)

# Builds and tests with the newest nightlies of TensorFlow and Keras, in .venv-nightly. They are
# built on libc++, so this needs Clang. It also needs `bazel` on the PATH.
test-nightly: export CC = $(CLANG)
test-nightly: export CXX = $(subst clang,clang++,$(CLANG))
test-nightly: | .venv-nightly/bin/uv
	@$(CXX) -stdlib=libc++ -xc++ -include version -fsyntax-only /dev/null || { \
	    echo "The nightly needs Clang and libc++, and CLANG=$(CLANG) cannot compile with libc++:" \
	        "run 'apt-get install clang-19 libc++-19-dev libc++abi-19-dev'." >&2; exit 1; }
	@command -v bazel > /dev/null || { \
	    echo "test-nightly needs Bazel $$(cat .bazelversion) on the PATH." >&2; exit 1; }
	printf '%s\n' tensorflow keras tf-keras > .venv-nightly/excludes.txt
	.venv-nightly/bin/uv pip install --quiet --python .venv-nightly --upgrade --compile-bytecode \
	    --excludes .venv-nightly/excludes.txt --editable ".[dev]" $(NIGHTLY_PACKAGES)
	.venv-nightly/bin/python -m keras_opt
	.venv-nightly/bin/python -m pytest $(PYTEST_FLAGS)
	.venv-nightly/bin/python -m pytest tests/install/test_bazel.py

sanitize: .venv/has-dev
	$(MAKE) --jobs=2 --file=tests/sanitizers/Makefile PYTHON=.venv/bin/python

lint: .venv/has-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	find tf_ops/cc tests/*/*.cc -type f -exec .venv/bin/clang-format --dry-run -Werror {} +

docs: .venv/has-dev
	.venv/bin/python -m scripts.api_reference
	.venv/bin/python -m scripts.benchmark_tables
	.venv/bin/python -m benchmarks.chart

constraints: .venv/has-dev
	.venv/bin/uv pip compile pyproject.toml --extra dev --upgrade --quiet --no-annotate \
	    --custom-compile-command "make constraints" --output-file constraints.txt

.venv/has-%: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv-nightly/bin/uv:
	$(PYTHON) -m venv .venv-nightly
	.venv-nightly/bin/python -m pip install --quiet uv
