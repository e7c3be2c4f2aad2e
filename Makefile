# Each target first installs what it lacks. docs/building.md has the details.
#
#   make demo [MODEL=path]   quantize a weight, or check a checkpoint, on the best device
#   make build               leave build/bin/nybble and build/lib
#   make test                run every test that this machine can
#   make test-gpu            run the GPU tests, and fail if there is no GPU
#   make test-emulated       run the CPU tests under QEMU, as old x86-64 and as Arm
#   make test-cuda-emulated  run the CUDA kernels on the CPU
#   make test-sass           inspect the machine code for Blackwell GeForce
#   make test-blackwell      on such a GPU, verify and time the block-scaled kernel
#   make test-xe             run the Intel GPU kernels on the CPU, and check their machine code
#   make bench-xe            verify and time them on an Intel GPU
#   make test-sanitizers     run the CPU tests under ASan, UBSan and TSan
#   make test-subproject     build the examples with nybble as a static subproject
#   make test-wheel          install the Python package with pip, and test it there
#   make test-windows        build the CPU library with MinGW, and run its tests under Wine
#   make test-oracles        test with the formats' libraries, torch and ONNX Runtime; installs 6 GB
#   make lint                check format and style;  make format  mends the former
#
#   CUDA=ON|OFF   default: ON if there is an NVIDIA GPU     JOBS=n   compilers at once
#   PRESET=name   one of CMakePresets.json                  OPTIONS='-D...'   for CMake

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.venv/cuda/bin:$(PATH):/usr/local/cuda/bin

PRESET ?= release
has_gpu = $(wildcard /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so)
CUDA ?= $(if $(filter generic sanitize%,$(PRESET)),OFF,$(if $(has_gpu)$(filter %gpu %gpus,$(PRESET)),ON,OFF))
# Whether the tests include the Python package's. A stock Python cannot load a sanitized module.
PYTHON_PACKAGE ?= $(if $(filter sanitize%,$(PRESET)),OFF,ON)
# A compiler process may take 1.5 GB.
JOBS ?= $(shell awk -v cpus=$$(nproc) '/MemAvailable/ { n = int($$2 / 1500000); \
                print (n < 1 ? 1 : n < cpus ? n : cpus) }' /proc/meminfo)

folder = $(if $(filter release,$(PRESET)),build,build-$(PRESET))
nybble = $(folder)/bin/nybble
toolkit = $(if $(filter ON,$(CUDA)),cuda) \
          $(if $(wildcard /etc/OpenCL/vendors/intel*.icd)$(filter all-gpus,$(PRESET)),xe)
ctest = ctest --test-dir $(folder) --output-on-failure --no-tests=error

# $(call configure,tests ON or OFF,Python package ON or OFF)
configure = cmake --preset $(PRESET) --log-level=WARNING -DNYBBLE_CUDA=$(CUDA) \
            -DNYBBLE_BUILD_TESTS=$(1) -DNYBBLE_BUILD_PYTHON=$(2) \
            $(if $(filter ON,$(2)),-DPython_EXECUTABLE="$$(command -v python3)") $(OPTIONS) > /dev/null

.PHONY: build demo test test-gpu test-emulated test-cuda-emulated test-sass test-blackwell test-xe \
        bench-xe test-sanitizers test-subproject test-wheel test-windows test-oracles build-tests \
        lint format clean

build:
	@scripts/setup.sh build $(toolkit)
	@$(call configure,OFF,OFF)
	@cmake --build $(folder) -j $(JOBS)

demo: build
ifdef MODEL
	$(nybble) check "$$MODEL"
else
	@printf '\nOne token through a weight of Llama-3-8B, as when generating:\n\n'
	$(nybble) gemm --quantize --b int4-g128 --m 1 --n 14336 --k 4096
	@printf '\n512 tokens, as when reading a prompt:\n\n'
	$(nybble) gemm --quantize --b int4-g128 --m 512 --n 14336 --k 4096
endif

build-tests:
	@scripts/setup.sh build $(toolkit) test $(if $(filter ON,$(PYTHON_PACKAGE)),python)
	@$(call configure,ON,$(PYTHON_PACKAGE))
	@cmake --build $(folder) -j $(JOBS)

test: build-tests
	$(ctest) -j $(JOBS)

test-gpu: build-tests
	$(nybble) gemm --device cuda --iterations 0
	$(ctest) -L gpu

test-emulated: build-tests
	@scripts/setup.sh emulation
	@scripts/emulate.sh $(folder) $(JOBS)

test-cuda-emulated: override PRESET = cuda-emulated
test-cuda-emulated: override CUDA = EMULATED
test-cuda-emulated:
	@scripts/setup.sh build cuda test blackwell
	@$(call configure,ON,OFF)
	@cmake --build $(folder) -j $(JOBS) --target emulated_tests
	$(ctest) -j $(JOBS) -R '^emulated'

test-sass:
	@scripts/setup.sh build cuda blackwell
	@cmake --preset release -B build-sass --log-level=WARNING -DNYBBLE_CUDA=ON -DNYBBLE_BUILD_CLI=OFF \
	  -DNYBBLE_BUILD_TESTS=OFF -DCMAKE_CUDA_ARCHITECTURES='120;121' $(OPTIONS) > /dev/null
	@cmake --build build-sass --target nybble_scaled_loop
	PATH="$(CURDIR)/.venv/blackwell/nvidia/cu13/bin:$$PATH" python3 scripts/check_sass.py \
	  build-sass/src/backend/cuda/CMakeFiles/nybble_scaled_loop.dir/kernels/scaled_loop.cu.o

test-blackwell: gemm = NYBBLE_CUDA_ARCH=120 $(nybble) gemm --device cuda --unpacked
test-blackwell: large = --m 2048 --n 5120 --k 8192
test-blackwell:
	@scripts/setup.sh blackwell
	@$(MAKE) --no-print-directory build-tests CUDA=ON PYTHON_PACKAGE=OFF
	NYBBLE_REQUIRE_GPU=1 $(ctest) -R '^cuda.scaled_loop$$'
	NYBBLE_REQUIRE_GPU=1 $(ctest) -R 'cuda.sm_120$$'
	$(gemm) $(large) --a nvfp4 --b nvfp4 --d bf16
	$(gemm) $(large) --d nvfp4 --d-scale ue8m0 --norm-constant 2
	$(gemm) $(large) --a mxfp8 --b mxfp6
	$(gemm) --d nvfp4 --c f16 --groups 50 --device-group

xe_tools = $(CURDIR)/.venv/xe
# $(call build_xe_tests,further arguments for CMake)
build_xe_tests = scripts/setup.sh build $(toolkit) xe test $(if $(filter ON,$(PYTHON_PACKAGE)),python) && \
                 $(call configure,ON,$(PYTHON_PACKAGE)) -DNYBBLE_XE=ON $(1) && \
                 cmake --build $(folder) -j $(JOBS) --target xe_tests

# Only the CPU's runtime is visible, so that this means the same on a machine with an Intel GPU.
test-xe:
	@scripts/xe-tools.sh
	@$(call build_xe_tests,-DNYBBLE_OCLOC=$(xe_tools)/bin/ocloc)
	LD_LIBRARY_PATH=$(xe_tools)/runtime/lib OCL_ICD_VENDORS=$(xe_tools)/runtime/etc/OpenCL/vendors \
	NYBBLE_REQUIRE_XE=1 $(ctest) -j $(JOBS) -L xe -E '^xe.gpu'

bench-xe:
	@$(call build_xe_tests)
	NYBBLE_REQUIRE_XE=1 $(ctest) -R '^xe.gpu'
	$(nybble) bench --device xe --formats int4-g128,int4-g128-zp,int8-g128,nf4,mxfp4,nvfp4 \
	  --shapes 4096x4096,14336x4096 --m 1,8,64,512,2048

# For what is compiled anew, with little optimization: Clang does that soonest.
quickly = -DCMAKE_C_COMPILER=clang-22 -DCMAKE_CXX_COMPILER=clang++-22 \
          -DNYBBLE_UNITY_BUILD=ON -DNYBBLE_FORCE_GENERIC=ON -DNYBBLE_CUDA=OFF -DNYBBLE_XE=OFF

test-sanitizers:
	@scripts/setup.sh build test clang
	@scripts/sanitize.sh $(JOBS) $(quickly) $(OPTIONS)

test-subproject: folder = build-subproject
test-subproject:
	@scripts/setup.sh build clang
	@cmake -S tests/subproject -B $(folder) -G Ninja --log-level=WARNING $(quickly) $(OPTIONS) > /dev/null
	@cmake --build $(folder) -j $(JOBS)
	$(ctest)

test-wheel: folder = build-wheel
test-wheel:
	@scripts/setup.sh build $(toolkit) python
	@python3 -m venv --clear $(folder)
	NYBBLE_CUDA=$(CUDA) CMAKE_ARGS='$(OPTIONS)' $(folder)/bin/pip install -q . pytest
	$(nybble) gemm --iterations 0
	$(folder)/bin/python -B -m pytest -q -p no:cacheprovider tests/python

test-windows:
	@scripts/setup.sh build windows
	@scripts/windows.sh $(JOBS)

test-oracles: build-tests
	scripts/oracles.sh $(folder)

lint:
	@scripts/setup.sh build cuda xe test blackwell lint python
	@scripts/lint.sh $(JOBS)

format:
	@scripts/setup.sh lint
	@scripts/lint.sh --format

clean:
	rm -rf build build-*/
