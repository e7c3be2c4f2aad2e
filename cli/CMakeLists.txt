FetchContent_MakeAvailable(CLI11 nlohmann_json)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(nybble_cli_measuring OBJECT
  decoded_error.cpp
  npy.cpp
  timing/cpu_ceilings.cpp
  timing/cpu_rig.cpp
  timing/device_matrix.cpp
  timing/measure.cpp
  timing/operands.cpp
  timing/xe_rig.cpp)
target_include_directories(nybble_cli_measuring PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(nybble_cli_measuring PUBLIC nybble::nybble OpenMP::OpenMP_CXX)
nybble_compile_by_folder(nybble_cli_measuring)

add_executable(nybble_cli
  bench.cpp
  check.cpp
  gemm.cpp
  info.cpp
  layers.cpp
  main.cpp
  quantize.cpp
  report.cpp
  tune.cpp)
set_target_properties(nybble_cli PROPERTIES OUTPUT_NAME nybble)
target_link_libraries(nybble_cli PRIVATE
  nybble_cli_measuring CLI11::CLI11 nlohmann_json::nlohmann_json)
# Parsing and printing are not timed, and optimizing them would treble their compile time.
target_compile_options(nybble_cli PRIVATE $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O0>)
nybble_compile_by_folder(nybble_cli)

if(NYBBLE_HAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(nybble_cli_measuring PRIVATE timing/cuda_rig.cu)
  target_compile_definitions(nybble_cli_measuring PUBLIC NYBBLE_CLI_HAS_CUDA)
  target_link_libraries(nybble_cli_measuring PUBLIC ${CMAKE_DL_LIBS})
  # The run path lets it find the toolkit's cuBLAS, which it loads only if that is there.
  set_target_properties(nybble_cli PROPERTIES
    CUDA_RUNTIME_LIBRARY Static
    BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
