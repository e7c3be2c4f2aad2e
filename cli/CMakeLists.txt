FetchContent_MakeAvailable(CLI11 nlohmann_json)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(nybble_cli
  bench.cpp
  check.cpp
  decoded_error.cpp
  gemm.cpp
  info.cpp
  layers.cpp
  main.cpp
  npy.cpp
  quantize.cpp
  report.cpp
  timing/cpu_ceilings.cpp
  timing/cpu_rig.cpp
  timing/device_matrix.cpp
  timing/measure.cpp
  timing/operands.cpp
  timing/xe_rig.cpp
  tune.cpp)
set_target_properties(nybble_cli PROPERTIES OUTPUT_NAME nybble)
target_include_directories(nybble_cli PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(nybble_cli PRIVATE
  nybble::nybble CLI11::CLI11 nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
# Parsing and printing are not timed, and optimizing them would treble their compile time.
set_source_files_properties(
  bench.cpp check.cpp gemm.cpp info.cpp layers.cpp main.cpp quantize.cpp report.cpp tune.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O0>)

if(NYBBLE_HAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(nybble_cli PRIVATE timing/cuda_rig.cu)
  target_compile_definitions(nybble_cli PRIVATE NYBBLE_CLI_HAS_CUDA)
  target_link_libraries(nybble_cli PRIVATE ${CMAKE_DL_LIBS})
  # The run path lets it find the toolkit's cuBLAS, which it loads only if that is there.
  set_target_properties(nybble_cli PROPERTIES
    CUDA_RUNTIME_LIBRARY Static
    BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()
