# Each target first installs what it lacks. docs/building.md has the details.
#
#   make demo [MODEL=path]   quantize a layer, or check a checkpoint, on the best device
#   make build               leave build/bin/nybble and build/lib
#   make test                run every test that this machine can
#   make test-gpu            run the GPU tests, and fail if there is no GPU
#   make test-emulated       run the CPU tests under QEMU, as old x86-64 and as Arm
#   make test-cuda-emulated  run the CUDA kernels on the CPU
#   make test-oracles        test with the formats' libraries, torch and ONNX Runtime; installs 6 GB
#   make lint                check format and style;  make format  mends the former
#
#   CUDA=ON|OFF   default: ON if there is an NVIDIA GPU     JOBS=n   compilers at once
#   PRESET=name   one of CMakePresets.json                  OPTIONS='-D...'   for CMake

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.venv/cuda/bin:$(PATH):/usr/local/cuda/bin

PRESET ?= release
has_gpu = $(wildcard /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so)
CUDA ?= $(if $(filter generic sanitize,$(PRESET)),OFF,$(if $(has_gpu)$(filter plain-gpu,$(PRESET)),ON,OFF))
# Whether the tests include the Python package's. A stock Python cannot load a sanitized module.
PYTHON_PACKAGE ?= $(if $(filter sanitize,$(PRESET)),OFF,ON)
# A compiler process may take 1.5 GB.
JOBS ?= $(shell awk -v cpus=$$(nproc) '/MemAvailable/ { n = int($$2 / 1500000); \
                print (n < 1 ? 1 : n < cpus ? n : cpus) }' /proc/meminfo)

folder = $(if $(filter release,$(PRESET)),build,build-$(PRESET))
nybble = $(folder)/bin/nybble
toolkit = $(if $(filter ON,$(CUDA)),cuda)
ctest = ctest --test-dir $(folder) --output-on-failure --no-tests=error

# $(call configure,tests ON or OFF,Python package ON or OFF)
configure = cmake --preset $(PRESET) --log-level=WARNING -DNYBBLE_CUDA=$(CUDA) \
            -DNYBBLE_BUILD_TESTS=$(1) -DNYBBLE_BUILD_PYTHON=$(2) \
            $(if $(filter ON,$(2)),-DPython_EXECUTABLE="$$(command -v python3)") $(OPTIONS) > /dev/null

.PHONY: build demo test test-gpu test-emulated test-cuda-emulated test-oracles build-tests lint format clean

build:
	@scripts/setup.sh build $(toolkit)
	@$(call configure,OFF,OFF)
	@cmake --build $(folder) -j $(JOBS)

demo: build
ifdef MODEL
	$(nybble) check "$$MODEL"
else
	@printf '\nOne token through a layer of Llama-3-8B, as when generating:\n\n'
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
	@scripts/setup.sh build cuda test
	@$(call configure,ON,OFF)
	@cmake --build $(folder) -j $(JOBS) --target emulated_tests
	$(ctest) -j $(JOBS) -R '^emulated'

test-oracles: build-tests
	scripts/oracles.sh $(folder)

lint:
	@scripts/setup.sh build cuda test lint python
	@scripts/lint.sh $(JOBS)

format:
	@scripts/setup.sh lint
	@scripts/lint.sh --format

clean:
	rm -rf build build-*/
