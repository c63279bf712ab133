PYTHON ?= python3
BIN := .venv/bin
MKDOCS := NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs

.PHONY: test lint unit docs serve-docs demo gpu-check

test: .venv/dev-installed
	$(MAKE) --no-print-directory --jobs 2 lint unit

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MKDOCS) build --strict

unit: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

docs: .venv/docs-installed
	$(MKDOCS) build --strict

serve-docs: .venv/docs-installed
	$(MKDOCS) serve

demo: .venv/demo-installed
	$(BIN)/driftwise demo --overwrite

# Everything that needs a CUDA device: graph replay against eager execution, then the speed and memory figures.
gpu-check: .venv/dev-installed
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA device.')"
	$(BIN)/pytest tests/core/execution/test_cuda.py
	$(BIN)/driftwise bench --model builtin:wrn28-10 --untrained 10 --table6 --device cuda
	$(BIN)/driftwise bench --model torchvision:resnet50 --untrained 1000 --size 224 --device cuda \
		--methods auto,tent,artta,rmt,cotta --batch-sizes 10 --modes exact,fast+graph

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
