FetchContent_MakeAvailable(GTest)

# A test program that may reach the library's internals.
function(nybble_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE nybble_objects GTest::gmock GTest::gtest_main)
  # Optimizing the assertions would take longer than running them.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-O0>)
endfunction()

add_subdirectory(support)
add_subdirectory(api)
add_subdirectory(conformance)
add_subdirectory(format)
add_subdirectory(checkpoint)
add_subdirectory(install)
add_subdirectory(layout)
if(NYBBLE_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(NYBBLE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
