find_package(Python3 COMPONENTS Interpreter)

# Runs one class of test_command.py. Without Python the test fails, rather than going missing.
function(nybble_add_command_test name class)
  add_test(NAME cli.${name}
    COMMAND "${Python3_EXECUTABLE}" ${CMAKE_CURRENT_SOURCE_DIR}/test_command.py ${class})
  set_tests_properties(cli.${name} PROPERTIES
    ENVIRONMENT "NYBBLE=$<TARGET_FILE:nybble_cli>;ASAN_OPTIONS=allocator_may_return_null=1"
    SKIP_REGULAR_EXPRESSION "OK \\(skipped=" ${ARGN})
endfunction()

nybble_add_command_test(usage Usage)
nybble_add_command_test(gemm Gemm)
nybble_add_command_test(block_scaled BlockScaled)
nybble_add_command_test(bench Bench)
nybble_add_command_test(check Check)
nybble_add_command_test(pages Pages)
nybble_add_command_test(published PublishedLayers)
nybble_add_command_test(gpu OnGpu LABELS gpu)
