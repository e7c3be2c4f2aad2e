# The schemes of schemes.hpp, each with the formats for which NYBBLE_FORMATS keeps it.
set(uses
  "int4_g128=^int4" "int4_g128_zp=^int4" "int4_g32=^(int4|q4_0)" "int4_g32_offset=^(int4|q4_[1k])"
  "int8_g32=^(int8|q8_0)" "table_g32=^(nf4|table4|iq4)" "e2m1_nv=^nvfp4" "e2m1_mx=^mxfp4"
  "e4m3_g32=^(fp8|mxfp8$)" "int2=^(int2|q2_k)" "int3=^(int3|q3_k)" "int4=^int4-g"
  "int5=^(int5|q5_)" "int6=^(int6|q6_k)" "int8=^int8-g" "table=^(nf4|table4)-" "e2m1=^(nv|mx)fp4-"
  "e2m3=^mxfp6-e2m3" "e3m2=^mxfp6$" "e4m3=^(fp8|mxfp8)-g" "e5m2=^mxfp8-e5m2")
set(NYBBLE_FORMATS "" CACHE STRING "Build tuned GPU kernels for these formats only")
string(TOLOWER "${NYBBLE_FORMATS}" formats)
string(REPLACE "," ";" formats "${formats}")
set(unknown "${formats}")
set(schemes "")
foreach(use IN LISTS uses)
  string(REGEX MATCH "^(.+)=(.+)$" use "${use}")
  set(scheme ${CMAKE_MATCH_1})
  set(pattern "${CMAKE_MATCH_2}")
  set(served "${formats}")
  list(FILTER served INCLUDE REGEX "${pattern}")
  list(FILTER unknown EXCLUDE REGEX "${pattern}")
  if(NYBBLE_HAS_TUNED_GPU_KERNELS AND (served OR NOT formats))
    list(APPEND schemes ${scheme})
  endif()
endforeach()
if(unknown)
  message(FATAL_ERROR "NYBBLE_FORMATS holds '${unknown}'; expected names such as int4-g128;nvfp4")
endif()

list(LENGTH schemes scheme_count)
list(TRANSFORM schemes REPLACE "^(.+)$" "\"\\1\"" OUTPUT_VARIABLE scheme_names)
list(JOIN scheme_names ", " scheme_names)
# nvcc takes half as long over a file's headers as over a scheme's kernels, so three share a file.
math(EXPR batch_count "(${scheme_count} + 2) / 3")

set(has_scaled_loop false)
if(NYBBLE_BLOCK_SCALED_GEMM AND NYBBLE_SCALED_ARCHITECTURES AND formats MATCHES "^$|nvfp4|mxfp")
  set(has_scaled_loop true)
endif()
set(has_fp8_loop false)
if(NYBBLE_BLOCK_SCALED_GEMM AND NYBBLE_HAS_TMA AND formats MATCHES "^$|(^|;)fp8")
  set(has_fp8_loop true)
endif()
configure_file(built_schemes.hpp.in built_schemes.hpp @ONLY)

target_sources(nybble_objects PRIVATE
  backend.cpp
  choose.cpp
  cost_model.cpp
  experts.cpp
  fp8_launch.cpp
  gpu.cpp
  groups.cpp
  image_packing.cpp
  kernel_table.cpp
  launch.cpp
  plan.cpp
  plan_timer.cpp
  route.cpp
  scaled_launch.cpp
  task_launch.cpp
  tensor_maps.cpp
  tuning.cpp
  tuning_cache.cpp
  uploader.cpp)

# Tuning results hold for one build of this back end.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.hpp *.cu *.cuh)
set(digest ${CMAKE_CURRENT_BINARY_DIR}/build_digest.cpp)
add_custom_command(OUTPUT ${digest} DEPENDS digest.cmake ${sources} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${digest} "-DSOURCES=${sources}"
    "-DSETTINGS=${CMAKE_CUDA_COMPILER_VERSION} ${schemes}" -P ${CMAKE_CURRENT_SOURCE_DIR}/digest.cmake)
add_library(nybble_build_digest OBJECT ${digest})
target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_build_digest>)
target_sources(nybble_objects INTERFACE $<TARGET_OBJECTS:nybble_build_digest>)

target_link_libraries(nybble_objects PUBLIC ${NYBBLE_CUDA_RUNTIME})
target_link_libraries(nybble PRIVATE ${NYBBLE_CUDA_RUNTIME})

# Compiles a source of kernels for some architectures, into the library.
function(nybble_add_kernels name source architectures)
  add_library(${name} OBJECT kernels/${source})
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/src)
  target_compile_definitions(${name} PRIVATE NYBBLE_STATIC ${ARGN})
  if(TARGET nybble_emulator)
    nybble_emulate_kernels(${name})
  else()
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
    target_compile_options(${name} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  endif()
  target_sources(nybble PRIVATE $<TARGET_OBJECTS:${name}>)
  target_sources(nybble_objects INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

foreach(name plain elementwise operands groups image_packing)
  nybble_add_kernels(nybble_${name} ${name}.cu "${NYBBLE_CUDA_ARCHITECTURES}")
endforeach()
# Codes and scales must have the same bits on every device.
foreach(target nybble_operands nybble_image_packing)
  target_compile_options(${target} PRIVATE $<IF:$<COMPILE_LANGUAGE:CUDA>,-fmad=false,-ffp-contract=off>)
endforeach()
set(batch 0)
while(batch LESS batch_count)
  nybble_add_kernels(nybble_mma_${batch} mma_loop.cu "${NYBBLE_MMA_ARCHITECTURES}" NYBBLE_BATCH=${batch})
  if(NYBBLE_HAS_TMA)
    nybble_add_kernels(nybble_tma_${batch} tma_loop.cu 90a-real NYBBLE_BATCH=${batch})
  endif()
  if(NYBBLE_HAS_BULK)
    nybble_add_kernels(nybble_bulk_${batch} bulk_loop.cu 90a-real NYBBLE_BATCH=${batch})
  endif()
  math(EXPR batch "${batch} + 1")
endwhile()
if(has_fp8_loop)
  nybble_add_kernels(nybble_fp8_loop fp8_loop.cu 90a-real)
endif()
if(has_scaled_loop)
  nybble_add_kernels(nybble_scaled_loop scaled_loop.cu "${NYBBLE_SCALED_ARCHITECTURES}")
endif()
