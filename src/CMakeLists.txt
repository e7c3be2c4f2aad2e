find_package(OpenMP REQUIRED COMPONENTS CXX)
configure_file(build_config.hpp.in build_config.hpp @ONLY)

# The tests link these objects, to reach what the library does not export.
add_library(nybble_objects OBJECT
  api/c/checkpoints.cpp
  api/c/experts.cpp
  api/c/products.cpp
  api/c/runtime.cpp
  api/c/weights.cpp
  api/device.cpp
  api/device_group.cpp
  api/dispatch.cpp
  api/experts.cpp
  api/matmul.cpp
  api/packed_experts.cpp
  api/packed_matrix.cpp
  api/problem_checks.cpp
  api/quantized_tensors.cpp
  api/regions.cpp
  api/scaled_view.cpp
  api/tuning.cpp
  layout/packing.cpp
  layout/tile_order.cpp
  support/os.cpp
  support/parallel.cpp)
target_include_directories(nybble_objects PUBLIC
  ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(nybble_objects PUBLIC NYBBLE_BUILDING)
target_link_libraries(nybble_objects PUBLIC OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# Decoded weights and quantized codes must have the same bits on every machine.
target_compile_options(nybble_objects PRIVATE
  $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-ffp-contract=off>)

add_library(nybble $<TARGET_OBJECTS:nybble_objects>)
add_library(nybble::nybble ALIAS nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(nybble INTERFACE cxx_std_20)
target_link_libraries(nybble PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
if(NOT BUILD_SHARED_LIBS)
  target_compile_definitions(nybble_objects PUBLIC NYBBLE_STATIC)
  target_compile_definitions(nybble INTERFACE NYBBLE_STATIC)
endif()

add_subdirectory(format)
add_subdirectory(checkpoint)
add_subdirectory(backend/cpu)
if(NYBBLE_HAS_CUDA)
  add_subdirectory(backend/cuda)
endif()
if(NYBBLE_HAS_XE)
  add_subdirectory(backend/xe)
endif()
nybble_compile_by_folder(nybble_objects)
