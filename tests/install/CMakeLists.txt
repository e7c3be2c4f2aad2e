# Not built, since the test builds them as a user would. This gives editors and linters their flags.
add_library(nybble_examples OBJECT EXCLUDE_FROM_ALL
  ${PROJECT_SOURCE_DIR}/examples/linear_layer.c ${PROJECT_SOURCE_DIR}/examples/linear_layer.cpp)
target_link_libraries(nybble_examples PRIVATE nybble::nybble)

# An installed copy cannot run here, but the examples still use only what the library exports.
if(CMAKE_CROSSCOMPILING)
  foreach(language c cpp)
    add_executable(example_${language} ${PROJECT_SOURCE_DIR}/examples/linear_layer.${language})
    target_link_libraries(example_${language} PRIVATE nybble::nybble)
    add_test(NAME example.${language} COMMAND example_${language})
  endforeach()
  return()
endif()

add_test(NAME install COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work
  -DSOURCE=${PROJECT_SOURCE_DIR}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
