find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module GLOBAL)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(nybble_python NOMINSIZE NB_DOMAIN nybble NB_SUPPRESS_WARNINGS
  binding/arguments.cpp binding/array.cpp binding/experts.cpp binding/matmul.cpp binding/module.cpp
  binding/quantized.cpp binding/scaled.cpp binding/state.cpp binding/weights.cpp)
target_link_libraries(nybble_python PRIVATE nybble::nybble)
nybble_compile_by_folder(nybble_python)
# nanobind's own sources are not ours to keep free of warnings.
get_target_property(runtime nybble_python LINK_LIBRARIES)
list(FILTER runtime INCLUDE REGEX "^nanobind")
target_compile_options(${runtime} PRIVATE -w)

# The build tree holds the whole package, for PYTHONPATH=build/python.
set(package ${CMAKE_CURRENT_BINARY_DIR}/nybble)
set_target_properties(nybble_python PROPERTIES
  OUTPUT_NAME _core
  LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH ${NYBBLE_ORIGIN}/${CMAKE_INSTALL_LIBDIR})
file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/nybble/torch ${package}/torch SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/nybble nybble/*.py*)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/nybble/${source} ${package}/${source} SYMBOLIC)
endforeach()

if(SKBUILD)
  include(${CMAKE_CURRENT_SOURCE_DIR}/refuse_idle_gpu.cmake)
  install(TARGETS nybble_python DESTINATION .)
endif()
