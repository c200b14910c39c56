PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
VLLM_VENV := .venv-vllm
TRITON := $(abspath .venv-triton)
OUT ?= bench.json
# Everything but the tests that train whole runs, start servers or launch processes.
QUICK := $(addprefix tests/common/,data grading kernels scoring text weights/test_models.py test_composition.py test_seam.py \
  resolving/test_defaults.py resolving/test_precedence.py sampling/test_grammars.py episodes/test_tools.py \
  training/test_loop.py training/test_loss.py training/test_distillation.py) \
  $(filter-out %_runs.py,$(wildcard tests/recipes/*/test_*.py))

.PHONY: install demo test test-quick test-slow test-gpu test-graphs gpu-check test-vllm check bench reproduce

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,teacher,embeddings,quantize,studies]"
	touch $@

demo: install
	$(BIN)/grpo-recipes train expo --preset demo

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal

test-quick: install
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

test-slow: install
	$(BIN)/pytest -q -m slow

test-gpu: install
	$(BIN)/pytest -q -m "gpu or graphs"

# Triton stands apart, so that the other tests run without it, as a CPU's users do.
$(TRITON)/.installed: constraints.txt | $(INSTALLED)
	$(BIN)/pip install -q --no-deps --upgrade -c constraints.txt --target $(TRITON) triton
	touch $@

test-graphs: install $(TRITON)/.installed
	TRITON_INTERPRET=1 PYTHONPATH=$(TRITON) $(BIN)/pytest -q -n 2 -m graphs tests/common/sampling/test_graphs.py

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check --out gpu-check.json

$(VLLM_VENV)/.installed: pyproject.toml constraints.txt scripts/install-vllm-cpu.sh
	PYTHON=$(PYTHON) bash scripts/install-vllm-cpu.sh $(VLLM_VENV)
	touch $@

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/pytest -q -m "vllm and not gpu"

# mypy and import-linter need the package under its installed name, so they get a scratch folder of links.
check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typecheck/grpo_recipes
	for part in $(wildcard *.py) common recipes data; do ln -sfn ../../$$part .typecheck/grpo_recipes/$$part; done
	ln -sfn ../benchmarks .typecheck/benchmarks
	ln -sfn ../studies .typecheck/studies
	cd .typecheck && $(abspath $(BIN))/mypy --config-file ../pyproject.toml grpo_recipes benchmarks studies
	cd .typecheck && $(abspath $(BIN))/lint-imports --no-cache --config ../pyproject.toml

bench: install
	$(BIN)/python -m benchmarks.bench --out $(OUT)

# DATA is a folder with the public files, which are otherwise fetched.
study-%: install
	$(BIN)/python -m studies $* $(if $(DATA),--data "$(DATA)")

reproduce: $(addprefix study-,checks convrec atgrpo trimpi brrm expo spine calculator demos)
