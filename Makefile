# Each target makes the environment that it needs, so Python 3.11+ and make are all that must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The GPU extra that fits the driver: cu13, cu12, or none.
EXTRA := $(shell $(PYTHON) tools/gpu_extra.py)
comma := ,
EXTRAS := plot,threads$(if $(EXTRA),$(comma)$(EXTRA))
RUNS := $(VENV)/installed-run-$(EXTRA)
DEVELOPS := $(VENV)/installed-dev-$(EXTRA)

# The checks start hundreds of Python processes. Without bytecode, each would compile plait and rewrite the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow lint kernels libraries installs benchmarks sanitize clean

demo: $(RUNS)
	$(BIN)/plait bench

# The references are small, and BLAS's idle threads would spin on the other process's core.
# The emulator stands in for CuPy and the driver in a whole process, so its tests have a run of their own.
test: $(DEVELOPS)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'
	OPENBLAS_NUM_THREADS=1 PLAIT_EMULATE_GPU=1 $(BIN)/pytest -q -n 2 --dist worksteal -m gpu tests/engine

slow: $(DEVELOPS)
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(DEVELOPS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/plait compat --check pyproject.toml --strict

# Compiles every kernel with the oldest NVRTC that plait supports, and the newest of CUDA 12 and of 13.
kernels:
	@$(PYTHON) tools/check_python.py
	tools/compile_kernels.sh $(PYTHON) .venv-nvrtc-12.2 'cuda-bindings==12.*' 'nvidia-cuda-nvrtc-cu12==12.2.*'
	tools/compile_kernels.sh $(PYTHON) .venv-nvrtc-12 'cuda-bindings==12.*' 'nvidia-cuda-nvrtc-cu12'
	tools/compile_kernels.sh $(PYTHON) .venv-nvrtc-13 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'

# Loads NVIDIA's real wheels, compares with cuda-pathfinder, and checks our declarations against their headers.
# It downloads about 1.5 GB, and needs no GPU.
libraries:
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet --upgrade --editable '.[cu13-tensor]' 'cuda-toolkit[crt]' pytest hypothesis
	PLAIT_REQUIRE_WHEELS=1 .venv-libraries/bin/pytest -q tests/toolchain/test_real_wheels.py tests/tensor/test_declarations.py \
		'tests/test_docs.py::test_the_python_snippets_run[docs/toolchain.md]'

installs: $(DEVELOPS)
	tools/check_installs.sh $(abspath $(BIN))/python

# A script fails if it misses a target, which must not keep the later ones from running.
BENCHMARKS := import_time.py 'sparse_large.py build/sparse_large.json' \
	'sparse_large_report.py build/sparse_large.json --chart build/sparse_large.svg' \
	small_calls.py spmv_real.py operations_real.py operations_cpu.py threads_cpu.py 'threads_cpu.py --start' distributed_cpu.py \
	single_calls.py solvers.py 'solvers.py --cpu' multigrid.py 'multigrid.py --cpu' \
	entries.py 'entries.py --cpu' pruned_layers.py einsum_random.py einsum_new_shapes.py 'einsum_new_shapes.py --cpu' \
	einsum_gpu.py einsum_cpu.py einsum_sparse.py gradients.py graph_learning.py jax_loops.py \
	block_sparse.py 'block_sparse.py --cpu' decompositions.py dmrg_sweep.py

benchmarks: $(DEVELOPS)
	status=0; for script in $(BENCHMARKS); do $(BIN)/python benchmarks/$$script || status=1; done; exit $$status

sanitize: $(DEVELOPS)
	tools/sanitize.sh $(BIN)/python

clean:
	rm -rf .venv .venv-*

$(BIN)/pip:
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv $(VENV)

$(RUNS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

$(DEVELOPS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS),dev]'
	touch $@
