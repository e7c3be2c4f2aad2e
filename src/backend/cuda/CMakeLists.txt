# Those of schemes.hpp.
set(schemes
  int4_g128 int4_g128_zp int4_g32 int4_g32_offset int8_g32 table_g32 e2m1_nv e2m1_mx e4m3_g32
  int2 int3 int4 int5 int6 int8 table e2m1 e2m3 e3m2 e4m3 e5m2)
set(NYBBLE_CUDA_SCHEMES "" CACHE STRING "Build tuned GPU kernels for these schemes only")
foreach(scheme IN LISTS NYBBLE_CUDA_SCHEMES)
  if(NOT scheme IN_LIST schemes)
    message(FATAL_ERROR "NYBBLE_CUDA_SCHEMES holds '${scheme}'; expected some of ${schemes}")
  endif()
endforeach()
if(NOT NYBBLE_HAS_TUNED_GPU_KERNELS)
  set(schemes "")
elseif(NYBBLE_CUDA_SCHEMES)
  set(schemes ${NYBBLE_CUDA_SCHEMES})
endif()

list(LENGTH schemes scheme_count)
list(TRANSFORM schemes REPLACE "^(.+)$" "\"\\1\"" OUTPUT_VARIABLE scheme_names)
list(JOIN scheme_names ", " scheme_names)
configure_file(built_schemes.hpp.in built_schemes.hpp @ONLY)

target_sources(nybble_objects PRIVATE
  backend.cpp
  choose.cpp
  cost_model.cpp
  gpu.cpp
  kernel_table.cpp
  launch.cpp
  plan.cpp
  tensor_maps.cpp
  weight_image.cpp)
target_link_libraries(nybble_objects PUBLIC CUDA::cudart_static)
target_link_libraries(nybble PRIVATE CUDA::cudart_static)

# Compiles a source of kernels for some architectures, into the library.
function(nybble_add_kernels name source architectures)
  add_library(${name} OBJECT kernels/${source})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name} PRIVATE NYBBLE_STATIC ${ARGN})
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  target_sources(nybble PRIVATE $<TARGET_OBJECTS:${name}>)
  target_sources(nybble_objects INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

nybble_add_kernels(nybble_plain plain.cu "${NYBBLE_CUDA_ARCHITECTURES}")
nybble_add_kernels(nybble_elementwise elementwise.cu "${NYBBLE_CUDA_ARCHITECTURES}")
foreach(scheme IN LISTS schemes)
  nybble_add_kernels(nybble_mma_${scheme} mma_loop.cu "${NYBBLE_MMA_ARCHITECTURES}" NYBBLE_SCHEME="${scheme}")
  if(NYBBLE_HAS_TMA)
    nybble_add_kernels(nybble_tma_${scheme} tma_loop.cu 90a-real NYBBLE_SCHEME="${scheme}")
  endif()
endforeach()
