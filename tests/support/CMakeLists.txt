# Fixtures over the public API. They fill and compare many buffers, so they are optimized.
add_library(nybble_test_support OBJECT families.cpp memory.cpp operand.cpp product.cpp
  scaled_operand.cpp)
target_include_directories(nybble_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(nybble_test_support PUBLIC nybble_objects GTest::gtest)
target_compile_options(nybble_test_support PRIVATE
  $<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-O1>)
nybble_compile_by_folder(nybble_test_support)

add_library(nybble_device_test_main OBJECT device_main.cpp)
target_link_libraries(nybble_device_test_main PUBLIC nybble_test_support)

# A test program that runs on `test_device()`, and reports a skip where that is absent.
function(nybble_device_test_program name)
  nybble_test_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE nybble_device_test_main nybble_test_support)
endfunction()

# Registers a run of such a program on `device`. Further arguments are NAME=value settings.
function(nybble_add_device_test name program device)
  add_test(NAME ${name} COMMAND ${program} --gtest_brief=1)
  # Spinning threads would starve the tests that run beside this one.
  set(settings OMP_WAIT_POLICY=passive NYBBLE_TEST_DEVICE=${device}
    NYBBLE_CACHE_DIR=${PROJECT_BINARY_DIR}/untuned ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}" SKIP_RETURN_CODE 77)
  if(device STREQUAL "cuda")
    set_tests_properties(${name} PROPERTIES LABELS gpu)
  elseif(device STREQUAL "xe")
    set_tests_properties(${name} PROPERTIES LABELS xe)
  endif()
endfunction()
