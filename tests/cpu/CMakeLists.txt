nybble_device_test_program(cpu_test choice_test.cpp kernels_test.cpp)

# The suites named Pure* execute no kernel, so once is enough.
add_test(NAME cpu.choice COMMAND cpu_test --gtest_brief=1 --gtest_filter=Pure*)
foreach(path IN LISTS NYBBLE_CPU_PATHS)
  nybble_add_device_test(cpu.${path} cpu_test cpu NYBBLE_CPU_ISA=${path} GTEST_FILTER=-Pure*)
endforeach()

if(CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_test(NAME cpu.inlining
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_inlining.sh ${CMAKE_OBJDUMP} $<TARGET_FILE:nybble>)
endif()
