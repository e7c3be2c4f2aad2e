nybble_test_program(api_test c_api_test.cpp errors_test.cpp)
target_link_libraries(api_test PRIVATE nybble_test_support)
target_compile_definitions(api_test PRIVATE NYBBLE_TEST_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
add_test(NAME api COMMAND api_test --gtest_brief=1)

nybble_test_program(threads_test threads_test.cpp)
target_link_libraries(threads_test PRIVATE nybble_test_support)
add_test(NAME threads COMMAND threads_test --gtest_brief=1)
