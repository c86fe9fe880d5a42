# Each target makes its own virtual environment. PYTHON picks the interpreter, and ARGS goes to
# the program: make train ARGS="--policy mixed_float8".
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
ENV = .venv-$(TAG)
# Otherwise JAX looks for a GPU, and libtpu asks the cloud's metadata server which machine this is.
NO_HARDWARE = JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1
# Modules are compiled at their first import, not at installation, so that has to be stored.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train finetune finetune-vision test test-torch test-environment lint docs benchmark fuzz gpu plans test-plans plans-environment
.PRECIOUS: $(ENV)-%/ready

train: $(ENV)-examples/ready
	$(<D)/bin/python examples/train_lm.py $(ARGS)

finetune: $(ENV)-finetune/ready
	$(<D)/bin/python examples/finetune_llama.py $(ARGS)

finetune-vision: $(ENV)-vision/ready
	$(<D)/bin/python examples/finetune_vision.py $(ARGS)

# Half of the tests' time is compilation, so the compiled programs are kept for the next run.
test: export JAX_COMPILATION_CACHE_DIR ?= $(CURDIR)/$(ENV)-test/compiled
test: $(ENV)-test/ready
	$(<D)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-environment: $(ENV)-test/ready

test-torch: $(ENV)-test-torch/ready
	$(<D)/bin/python -m pytest -q -k "torchax or vision or frameworks" tests/test_torchax.py tests/project $(ARGS)

fuzz: $(ENV)-test/ready
	$(NO_HARDWARE) $(<D)/bin/python -m tests.fuzz.run $(ARGS)

benchmark: $(ENV)-test/ready
	$(<D)/bin/python benchmarks/run.py $(ARGS)

gpu: $(ENV)-gpu/ready
	$(<D)/bin/python benchmarks/gpu.py $(ARGS)

# The plans need jax 0.12, which needs Python 3.12.
ifeq ($(TAG),3.11)
plans test-plans plans-environment:
	@python=$$(.ci/find-python 3.12 3.13 3.14); \
	[ -n "$$python" ] || { echo "The plans need Python 3.12 or later. Pass it as PYTHON=..." >&2; exit 1; }; \
	$(MAKE) --no-print-directory $@ PYTHON="$$python"
else
plans: plans-environment
	$(NO_HARDWARE) $(ENV)-plans/bin/python benchmarks/plans.py $(ARGS)

test-plans: plans-environment
	$(NO_HARDWARE) $(ENV)-plans/bin/python -m pytest -q -n 2 --dist worksteal tests/plans $(ARGS)

# Fails without the GPU's compiler, where the tests would only be skipped.
plans-environment: $(ENV)-plans/ready
	@$(NO_HARDWARE) $(<D)/bin/python benchmarks/compilers.py
endif

lint: $(ENV)-dev/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

docs: $(ENV)-dev/ready
	$(<D)/bin/mkdocs build --strict

$(ENV)-%/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Pass PYTHON=python3.12, say.")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
