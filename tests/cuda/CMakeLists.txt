nybble_test_program(cuda_choice_test choice_test.cpp)
target_link_libraries(cuda_choice_test PRIVATE nybble_test_support)
add_test(NAME cuda.choice COMMAND cuda_choice_test --gtest_brief=1)

nybble_device_test_program(cuda_kernels_test kernels_test.cpp tracing_test.cpp)
nybble_add_device_test(cuda.kernels cuda_kernels_test cuda)
foreach(arch 80 86 100 120)
  nybble_add_device_test(cuda.kernels.sm_${arch} cuda_kernels_test cuda NYBBLE_CUDA_ARCH=${arch})
endforeach()

nybble_device_test_program(cuda_packing_test host_image.cpp packing_test.cpp)
nybble_add_device_test(cuda.packing cuda_packing_test cuda)

nybble_device_test_program(cuda_tuning_test ../conformance/allocation_count.cpp tuning_test.cpp)
nybble_add_device_test(cuda.tuning cuda_tuning_test cuda)
nybble_add_device_test(cuda.tuning.sm_86 cuda_tuning_test cuda NYBBLE_CUDA_ARCH=86)

if(TARGET nybble_scaled_loop)
  nybble_device_test_program(cuda_scaled_loop_test scaled_loop_test.cpp)
  nybble_add_device_test(cuda.scaled_loop cuda_scaled_loop_test cuda NYBBLE_CUDA_ARCH=120)
endif()

# Tools for whoever changes a kernel or the cost model; docs/cuda.md says how to use them.
foreach(tool plan_sweep fit_costs)
  add_executable(${tool} EXCLUDE_FROM_ALL ${tool}.cpp)
  target_include_directories(${tool} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${tool} PRIVATE nybble_objects)
endforeach()
