# CUTLASS is an oracle: `scripts/setup.sh blackwell` installs it, and only this test includes it.
set(wheel ${PROJECT_SOURCE_DIR}/.venv/blackwell/cutlass_library/source)
find_path(NYBBLE_CUTLASS_INCLUDE_DIR cute/atom/mma_traits_sm120.hpp HINTS ${wheel}/include)
find_path(NYBBLE_CUTLASS_UTIL_INCLUDE_DIR cutlass/util/reference/host/gett.hpp
  HINTS ${wheel}/tools/util/include ${NYBBLE_CUTLASS_INCLUDE_DIR})
if(NOT NYBBLE_CUTLASS_INCLUDE_DIR OR NOT NYBBLE_CUTLASS_UTIL_INCLUDE_DIR)
  return()
endif()

add_library(example79_oracle OBJECT oracle.cpp)
target_include_directories(example79_oracle PRIVATE ${PROJECT_SOURCE_DIR}/tests)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
target_include_directories(example79_oracle SYSTEM PRIVATE ${NYBBLE_CUTLASS_INCLUDE_DIR}
  ${NYBBLE_CUTLASS_UTIL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${cccl})
target_compile_options(example79_oracle PRIVATE -O0)

nybble_device_test_program(example79_test example79_test.cpp)
target_link_libraries(example79_test PRIVATE example79_oracle)
nybble_add_device_test(example79.cpu example79_test cpu)
nybble_add_device_test(example79.cuda example79_test cuda)
nybble_add_device_test(example79.cuda.sm_120 example79_test cuda NYBBLE_CUDA_ARCH=120)
