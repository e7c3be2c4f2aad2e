nybble_test_program(format_test format_test.cpp import_test.cpp quantize_test.cpp)
target_link_libraries(format_test PRIVATE nybble_test_support)
add_test(NAME format COMMAND format_test --gtest_brief=1)

# Shards have layouts of their own, so each back end multiplies by them.
nybble_device_test_program(rearrange_test rearrange_test.cpp)
nybble_add_device_test(rearrange.cpu rearrange_test cpu)
nybble_add_device_test(rearrange.cuda rearrange_test cuda)
