PYTHON_VERSION := $(shell cat .python-version)
VERSION_CHECK := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
# The first candidate that has that version. PYTHON=… names another interpreter.
PYTHON ?= $(shell for python in python$(PYTHON_VERSION) python3 python \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"; do \
	"$$python" $(VERSION_CHECK) 2>/dev/null && echo "$$python" && break; done)
BIN := .venv/bin
IS_VENV_CURRENT := $(shell $(BIN)/python $(VERSION_CHECK) 2>/dev/null && echo yes)
# An environment keeps its extra, since the two overwrite each other's files. EXTRA is expanded
# immediately, because create-venv deletes the files that identify it.
EXTRA := $(or $(EXTRA),$(if $(wildcard .venv/lib/*/site-packages/onnxruntime_gpu-*),gpu,cpu))
INSTALLED := .venv/.installed-$(EXTRA)
# Libraries are compiled when first imported. Unless that is kept, every process starts slowly.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-long lint docs snapshot test-install test-firefox test-gpu bench-gpu gpu-wheels

install: $(INSTALLED)

.PHONY: create-venv
create-venv:
	@"$(PYTHON)" $(VERSION_CHECK) 2>/dev/null || { \
		echo "Eyespot requires Python $(PYTHON_VERSION), which was not found."; \
		echo "Ray and ONNX Runtime have no builds for later versions."; \
		echo "Install it from https://www.python.org/downloads/, or with one of:"; \
		echo "  uv python install $(PYTHON_VERSION)"; \
		echo "  pyenv install $(PYTHON_VERSION)"; \
		echo "  conda create -n eyespot python=$(PYTHON_VERSION) && conda activate eyespot"; \
		echo "If it is not on PATH, run: make PYTHON=/path/to/python $(MAKECMDGOALS)"; \
		exit 1; } >&2
# If ensurepip fails, the partial .venv has no pip but would pass the version check.
	"$(PYTHON)" -m venv --clear .venv || { rm -rf .venv; exit 1; }

$(INSTALLED): pyproject.toml constraints.txt $(if $(IS_VENV_CURRENT),,create-venv)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[$(EXTRA),dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/eyespot demo

# Most of the time goes to starting processes, so two tests run at once, with a thread each.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/startup \
		$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not long" $(FLAGS)

test-long: $(INSTALLED)
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/startup $(BIN)/pytest -m long $(FLAGS)

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund

# This is the only target that needs Node.js.
lint: $(INSTALLED) node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

docs: $(INSTALLED)
	$(BIN)/python docs/reference.py

snapshot: $(INSTALLED)
	$(BIN)/python docs/snapshot.py

test-install: $(INSTALLED)
	$(BIN)/python -m benchmarks.reliability.installation

# It needs firefox and geckodriver on PATH.
test-firefox: $(INSTALLED)
	$(BIN)/pytest tests/firefox/pages.py

# These install nothing from the network, and so also run on a machine that has only torch and
# numpy, given the wheels that `make gpu-wheels` has put in .whl. DEVICE=cpu rehearses them.
DEVICE ?= cuda
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
CARRIED := $(if $(wildcard $(BIN)/python),,$(if $(wildcard .whl),.site))
ON_DEVICE := PYTHONPATH=.:$(CARRIED) PYTHONUNBUFFERED=1 $(GPU_PYTHON)
WHEELS_PYTHON ?= 3.12

test-gpu: $(CARRIED)
	EYESPOT_TEST_DEVICE=$(DEVICE) $(ON_DEVICE) -m pytest --confcutdir tests/gpu tests/gpu $(FLAGS)

bench-gpu: $(CARRIED)
	$(ON_DEVICE) -m benchmarks.speed.gpu --device $(DEVICE) $(FLAGS)

gpu-wheels:
	rm -rf .whl
	$(GPU_PYTHON) -m pip download --dest .whl --only-binary :all: --constraint constraints.txt \
		--python-version $(WHEELS_PYTHON) --platform manylinux2014_x86_64 \
		--platform manylinux_2_28_x86_64 pydantic safetensors pytest psutil

.site: .whl
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ .whl/*.whl
