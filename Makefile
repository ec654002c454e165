# Every target sets up the environments that it needs, under .venv*.
PYTHON ?= python3
BIN := .venv/bin
OPENMPI := .venv-openmpi/bin
LONG := .venv-long/bin
PASSES := parallel_device/tracing/passes
EXTENSIONS := collectives/_native parallel_device/core/_dispatch parallel_device/autodiff/_tape \
    parallel_device/fusion/_driver parallel_device/script/_window
SOURCES := pyproject.toml setup.py $(wildcard $(addsuffix csrc/*,$(dir $(EXTENSIONS))))

# The tests start hundreds of Pythons, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := -m pytest -p no:cacheprovider
# $(call on_ranks,environment,count): the tests that take `ranks` or `device`, under mpiexec.
on_ranks = $(1)/parallel-device run -n $(2) $(PYTEST) --only-mpi --no-summary
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
INCLUDES = $$($(BIN)/python -c "import numpy, sysconfig; print('-I' + numpy.get_include(), '-I' + sysconfig.get_path('include'))")
SUFFIX = $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")

.PHONY: demo test test-quick lint test-one test-mpi test-fake-gpu test-gpu test-sanitize test-versions test-long bench

demo: .venv/ready
	$(BIN)/python examples/heat.py
	$(BIN)/parallel-device run --distribute examples/heat.py

test:
	@$(MAKE) --no-print-directory --jobs=2 lint .venv-openmpi/ready
	@$(BIN)/python -m tests.runs one fake-gpu mpi

lint: .venv/ready
	@$(BIN)/ruff check --quiet .
	@$(BIN)/ruff format --check --quiet .
	@$(BIN)/mypy
	@report=$$($(BIN)/lint-imports --no-cache) || { echo "$$report"; exit 1; }

test-quick test-one test-fake-gpu: .venv/ready
	@$(BIN)/python -m tests.runs $(@:test-%=%)

test-mpi: .venv/ready .venv-openmpi/ready
	@$(BIN)/python -m tests.runs mpi

# Installs nothing, so it works offline. PYTHON needs CuPy, pytest, pytest-mpi, hypothesis, SciPy
# and this package's dependencies, but not the package. A compiler and MPI are used if they are there.
test-gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
test-gpu:
	$(PYTHON) -c "import cupy; assert cupy.cuda.runtime.getDeviceCount()"
	-$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) $(PYTEST) -m "gpu and not long"
	if $(PYTHON) -c "from launch import mpiexec; exit(not mpiexec.available())"; then \
	    $(PYTHON) -m launch run -n 2 $(PYTEST) --only-mpi --no-summary -m "gpu and not long"; fi

# On a copy, so that the ordinary build stays as it is. With libstdc++ loaded from the start,
# AddressSanitizer can follow the C++ exceptions of other packages.
test-sanitize: .venv/ready
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r collectives docs examples launch parallel_device tests pyproject.toml build/sanitize
	for name in $(EXTENSIONS); do \
	    $(CC) -shared -fPIC -g -O1 -foptimize-sibling-calls -fvisibility=hidden -std=gnu11 $(SANITIZE) \
	        $$(dirname $$name)/csrc/*.c $(INCLUDES) \
	        -lm -o build/sanitize/$$name$(SUFFIX) || exit; done
	cd build/sanitize && export PYTHONPATH=$$PWD PYTHONMALLOC=malloc \
	    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024 \
	    LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" && \
	    ../../$(BIN)/python $(PYTEST) --quick -m 'not (long or gpu or job)' tests/collectives/csrc \
	        tests/parallel_device/core tests/parallel_device/autodiff && \
	    CC="$(CC) $(SANITIZE)" ../../$(BIN)/python $(PYTEST) -m 'not (long or job)' \
	        tests/$(PASSES)/test_bits.py tests/$(PASSES)/test_groups.py && \
	    CC="$(CC) $(SANITIZE)" ../../$(BIN)/python $(PYTEST) -k '(random_programs and alone) or recorded or (test_arrays and not ranks)' \
	        tests/parallel_device/script && \
	    ../../$(call on_ranks,$(BIN),2) tests/collectives && \
	    ../../$(call on_ranks,$(BIN),3) tests/collectives

# Debian's own Open MPI and MPICH. Installing them needs root.
/usr/bin/mpiexec.openmpi /usr/bin/mpiexec.mpich:
	apt-get update -qq && apt-get install -y -qq --no-install-recommends openmpi-bin mpich

# The oldest and the newest Python and NumPy that we claim. conda-forge's Python is built for old
# systems, and so lacks some of the usual calls.
test-versions: .venv/ready .venv-oldest/ready .venv-newest/ready
	@$(BIN)/python -m tests.runs versions

.venv-newest/python/bin/python:
	micromamba create --quiet --yes --prefix .venv-newest/python --channel conda-forge python=3.15

test-long: test-versions .venv-long/ready .venv-openmpi/ready test-sanitize /usr/bin/mpiexec.openmpi /usr/bin/mpiexec.mpich
	@$(BIN)/python -m tests.runs long
	$(LONG)/python $(PYTEST) -m long
	$(call on_ranks,$(BIN),3) -m long tests/collectives/test_faults.py

bench: .venv/ready .venv-openmpi/ready .venv-intel/ready .venv-peers/ready
	$(BIN)/python benchmarks/scripts.py
	$(BIN)/python benchmarks/scripts.py -n 2
	PARALLEL_DEVICE_THREADS=1 $(BIN)/python benchmarks/scripts.py -n 2
	$(BIN)/python benchmarks/small_arrays.py
	.venv-peers/bin/python benchmarks/peers.py
	.venv-peers/bin/python benchmarks/compiled.py
	$(BIN)/python benchmarks/collectives_vs_mpi.py .venv .venv-openmpi .venv-intel
	$(BIN)/python benchmarks/tensors_vs_mpi.py .venv .venv-openmpi .venv-intel
	$(BIN)/parallel-device run -n 2 benchmarks/training_step.py
	$(BIN)/python benchmarks/one_process.py --large
	$(BIN)/parallel-device run -n 2 benchmarks/distributed_costs.py
	$(BIN)/parallel-device run -n 2 benchmarks/speed_up.py
	$(BIN)/parallel-device run --components 2 benchmarks/speed_up.py
	$(BIN)/parallel-device run -n 2 benchmarks/linear_algebra.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/parallel-device run -n 2 benchmarks/gpu_overhead.py
	benchmarks/two_hosts.sh

.venv/ready: PACKAGES = -e ".[mpich,dev]"
.venv-openmpi/ready: PACKAGES = -e ".[openmpi]" pytest pytest-mpi hypothesis
# It shares the extensions that .venv has built in place, so its own build is given no compiler.
.venv-openmpi/ready: private export CC = false
.venv-openmpi/ready: .venv/ready
.venv-intel/ready: PACKAGES = -e . impi-rt
.venv-peers/ready: PACKAGES = -e . jax numba numexpr scipy torch==2.13.0
.venv-long/ready: PACKAGES = -e ".[mpich,dev]" cupy-cuda13x nvidia-nccl-cu13 nvidia-cuda-nvrtc "moto[server]" s3fs \
    pyarrow
FOR_QUICK := pytest pytest-mpi hypothesis scipy matplotlib pandas
.venv-oldest/ready: PACKAGES = -e ".[mpich]" "numpy==2.0.*" $(FOR_QUICK)
.venv-newest/ready: PACKAGES = -e ".[mpich]" $(FOR_QUICK)
.venv-newest/ready: override PYTHON = .venv-newest/python/bin/python
.venv-newest/ready: .venv-newest/python/bin/python
%/ready: $(SOURCES)
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --disable-pip-version-check $(PACKAGES)
	touch $@
