# NYBBLE_CUDA=EMULATED: the C++ compiler builds the kernels, and the emulator takes the place of the
# CUDA runtime. Of the toolkit only the headers are used.

find_package(CUDAToolkit REQUIRED)
set(NYBBLE_EMULATOR_DIR ${CMAKE_CURRENT_LIST_DIR})

add_library(nybble_emulator STATIC
  ${NYBBLE_EMULATOR_DIR}/instructions.cpp
  ${NYBBLE_EMULATOR_DIR}/memory.cpp
  ${NYBBLE_EMULATOR_DIR}/runtime.cpp
  ${NYBBLE_EMULATOR_DIR}/threads.cpp
  ${NYBBLE_EMULATOR_DIR}/wgmma.cpp)
target_include_directories(nybble_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(nybble_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
# The fortified longjmp refuses to change stacks.
target_compile_options(nybble_emulator PRIVATE -U_FORTIFY_SOURCE)
target_link_libraries(nybble_emulator INTERFACE ubsan ${CMAKE_DL_LIBS})

# Has the C++ compiler take a target's CUDA sources. Its sanitizer gives the alignment faults.
function(nybble_emulate_kernels target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(${target} BEFORE PRIVATE
    ${NYBBLE_EMULATOR_DIR}/include ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE nybble_emulator)
  target_compile_options(${target} PRIVATE -include ${NYBBLE_EMULATOR_DIR}/builtins.hpp
    -O1 -fno-strict-aliasing -fsanitize=alignment,bounds -fno-sanitize-recover=all
    -Wno-unknown-pragmas -Wno-missing-field-initializers -Wno-maybe-uninitialized
    -Wno-unused-parameter)
endfunction()

set(NYBBLE_HAS_CUDA true)
set(NYBBLE_CUDA_RUNTIME nybble_emulator)
set(NYBBLE_HAS_TUNED_GPU_KERNELS true)
set(NYBBLE_HAS_TMA false)
set(NYBBLE_SCALED_ARCHITECTURES emulated)
set(NYBBLE_HAS_BULK true)
set(NYBBLE_ARCHITECTURE_COUNT 1)
set(NYBBLE_ARCHITECTURE_NAMES "\"emulated\"")
