PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint bench coverage survey targets fuzz clean

demo: .venv/demo.installed
	$(BIN)/python -m fixtures build/demo llama4_text
	$(BIN)/lower-model run build/demo/llama4_text.pt2 -o build/demo/llama4_text.onnx --verify

test: .venv/test.installed
	$(BIN)/python -m compileall -q lowering cli
	$(BIN)/pytest -n auto --dist worksteal -q --slice

test-all: .venv/test.installed
	$(BIN)/pytest -n auto --dist worksteal -q

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/test.installed
	$(BIN)/python -m benchmarks

coverage: .venv/test.installed
	$(BIN)/python -m tests.passes.complex.opinfo

survey: .venv/test.installed
	$(BIN)/python -m surveys

targets: .venv/test.installed
	$(BIN)/python -m surveys.probe

fuzz: .venv/test.installed
	FUZZ_EXAMPLES=20000 $(BIN)/pytest -n auto -q tests/fuzz

# torch goes first and pinned, since an open range pulls a CUDA build of several GB.
.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

clean:
	rm -rf build dist .cache
