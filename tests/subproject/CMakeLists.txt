# An outside project that builds nybble as a part of itself. `make test-subproject` runs it.

cmake_minimum_required(VERSION 4.4)
project(engine LANGUAGES C CXX)

add_subdirectory(../.. nybble)

get_target_property(type nybble::nybble TYPE)
if(NOT type STREQUAL "STATIC_LIBRARY" OR TARGET nybble_cli OR TARGET api_test OR CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "A subproject should add a static library, and change nothing else")
endif()

enable_testing()
foreach(language c cpp)
  add_executable(example_${language} ../../examples/linear_layer.${language})
  target_link_libraries(example_${language} PRIVATE nybble::nybble)
  add_test(NAME example.${language} COMMAND example_${language})
endforeach()
set_tests_properties(example.c PROPERTIES PASS_REGULAR_EXPRESSION "^100 232 364\n$")
