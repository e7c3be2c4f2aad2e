set(folder ${CMAKE_CURRENT_BINARY_DIR})

# One source, with the files that program.cl names in their places.
file(READ kernels/program.cl source)
string(REGEX MATCHALL "#include \"[^\"]+\"" includes "${source}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels/program.cl)
foreach(include IN LISTS includes)
  string(REGEX REPLACE "#include \"(.+)\"" "\\1" name "${include}")
  file(READ kernels/${name} text)
  string(REPLACE "${include}" "#line 1 \"${name}\"\n${text}" source "${source}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels/${name})
endforeach()
file(WRITE ${folder}/program.new "${source}")
file(COPY_FILE ${folder}/program.new ${folder}/program.cl ONLY_IF_DIFFERENT)

set(recipes "")
set(binaries "")

# Says how a program is compiled, and has ocloc do it if that knows the architecture.
macro(nybble_add_program name loop engine scheme type)
  string(TOUPPER "-DLOOP=LOOP_${loop} -DENGINE=ENGINE_${engine} -DSCHEME=SCHEME_${scheme} -DTYPE=TYPE_${type}" options)
  string(APPEND options " -cl-std=CL3.0")
  # Quantizing must divide as the host does.
  set(gpu_options "-cl-fp32-correctly-rounded-divide-sqrt -cl-intel-greater-than-4GB-buffer-required")
  # Some devices without dpas have no such mode.
  if("${loop}-${engine}" MATCHES "many_rows-dpas")
    string(APPEND gpu_options " -cl-intel-256-GRF-per-thread")
  endif()
  set(binary "")
  if(architecture IN_LIST NYBBLE_XE_PRECOMPILED)
    set(binary ${folder}/${architecture}/${name}.bin)
    list(APPEND binaries ${binary})
    add_custom_command(OUTPUT ${binary} DEPENDS ${folder}/program.cl VERBATIM
      COMMENT "Compiling ${name} for ${architecture}"
      COMMAND ${NYBBLE_OCLOC} compile -q -exclude_ir -device ${NYBBLE_DEVICE_${architecture}}
        -file ${folder}/program.cl -options "${options} ${gpu_options}" -o ${binary})
  endif()
  string(APPEND recipes "recipe(${architecture} ${name} \"${options}\" \"${gpu_options}\" \"${binary}\")\n")
endmacro()

# The programs of plan.cpp, under its names.
foreach(architecture IN LISTS NYBBLE_XE_BUILT)
  file(MAKE_DIRECTORY ${folder}/${architecture})
  nybble_add_program(plain plain fma int4 f32)
  nybble_add_program(none none fma int4 f32)
  if(NOT NYBBLE_FPA_INTB_GEMM)
    continue()
  endif()
  set(engine ${NYBBLE_ENGINE_${architecture}})
  set(types f16 bf16)
  if(engine STREQUAL "fma")
    set(types f32)
  endif()
  foreach(loop one_row few_rows many_rows)
    foreach(scheme int4 int8 table table_g16)
      foreach(type IN LISTS types)
        nybble_add_program(${loop}-${engine}-${scheme}-${type} ${loop} ${engine} ${scheme} ${type})
      endforeach()
    endforeach()
  endforeach()
endforeach()

file(CONFIGURE OUTPUT recipes.cmake CONTENT "${recipes}")
add_custom_command(OUTPUT ${folder}/embedded.cpp VERBATIM
  DEPENDS embed.cmake ${folder}/program.cl ${folder}/recipes.cmake ${binaries}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${folder} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)

add_library(nybble_xe OBJECT
  architecture.cpp
  arguments.cpp
  backend.cpp
  buffers.cpp
  devices.cpp
  opencl.cpp
  plan.cpp
  product.cpp
  queue.cpp
  recipes.cpp
  session.cpp
  steps.cpp
  ${folder}/embedded.cpp)
target_include_directories(nybble_xe PRIVATE $<TARGET_PROPERTY:nybble_objects,INCLUDE_DIRECTORIES>)
target_include_directories(nybble_xe SYSTEM PRIVATE ${NYBBLE_OPENCL_HEADERS})
target_compile_definitions(nybble_xe PRIVATE $<TARGET_PROPERTY:nybble_objects,COMPILE_DEFINITIONS>)
target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_xe>)
target_sources(nybble_objects INTERFACE $<TARGET_OBJECTS:nybble_xe>)
