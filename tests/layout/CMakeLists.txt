nybble_test_program(layout_test layout_test.cpp)
target_link_libraries(layout_test PRIVATE nybble_test_support)
add_test(NAME layout COMMAND layout_test --gtest_brief=1)

# A program of its own, with assertions on in any build. It links none of the library's objects,
# whose copies of the same inline functions may have them off.
add_executable(bounds_test bounds_test.cpp)
target_include_directories(bounds_test PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bounds_test PRIVATE GTest::gtest_main)
target_compile_options(bounds_test PRIVATE -UNDEBUG)
add_test(NAME layout.bounds COMMAND bounds_test --gtest_brief=1)
