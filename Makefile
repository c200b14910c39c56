PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
VLLM_VENV := .venv-vllm
TRITON := $(abspath .venv-triton)
OUT ?= bench.json
PRESET ?= tiny
SEEDS ?= 5
METHODS := $(patsubst recipes/%/config.py,%,$(wildcard recipes/*/config.py))
STUDIES := $(patsubst studies/results/%.json,%,$(wildcard studies/results/*.json))

.PHONY: install demo test test-slow test-gpu test-graphs gpu-check test-vllm check bench reproduce

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,teacher,embeddings,quantize,studies]"
	touch $@

demo: install
	$(BIN)/grpo-recipes train expo --preset demo

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal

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

# On a tiny task, every variant chooses among these rates by its last step's score on the validation rows.
RATES_atgrpo := 3e-5,1e-4,3e-4,1e-3,3e-3
RATES_brrm := 1.5e-4,4e-4,1e-3,3e-3
RATES_convrec := 2e-5,7e-5,2e-4,6e-4,1.5e-3
RATES_expo := 1e-4,3e-4,1e-3
RATES_spine := 5e-5,2e-4,6e-4,1.5e-3
RATES_trimpi := 7e-5,1.5e-4,5e-4,1.5e-3,4e-3
SWEEP_tiny = --sweep learning_rate=$(RATES_$*) --set eval.every=1000 $(ALSO_$*)
PRESET_tiny_atgrpo := tiny-sokoban
ALSO_expo := --set eval.samples=1 --set eval.temperature=0
ALSO_spine := --validation-data builtin:spellings/validation --set eval_votes=0

reproduce-%: install
	$(BIN)/grpo-recipes compare $* --preset $(or $(PRESET_$(PRESET)_$*),$(PRESET)) --seeds $(SEEDS) $(SWEEP_$(PRESET)) --out runs/reproduce/$(PRESET)/$*
	$(if $(filter tiny,$(PRESET)),$(BIN)/python -m studies.page runs/reproduce/tiny)

# DATA is a folder with the study's public files, which are otherwise fetched.
study-%: install
	$(BIN)/python -m studies $* $(if $(DATA),--data "$(DATA)")

reproduce: $(addprefix reproduce-,$(METHODS)) $(if $(filter tiny,$(PRESET)),$(addprefix study-,$(STUDIES)))
