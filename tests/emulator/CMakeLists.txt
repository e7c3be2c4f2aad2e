# What `make test-cuda-emulated` runs: the GPU's tests, less those that take seconds here.
function(nybble_add_emulated_test name program architecture filter)
  nybble_add_device_test(emulated.${name} ${program} cuda NYBBLE_CUDA_ARCH=${architecture}
    GTEST_FILTER=${filter} NYBBLE_REQUIRE_GPU=1 NYBBLE_TEST_CASES=40 NYBBLE_TEST_PLANS=4)
endfunction()

nybble_add_emulated_test(conformance.sm_120 conformance_test 120
  -*ThanAGridHasBlocks:*Beyond32Bits)
nybble_add_emulated_test(kernels.sm_80 cuda_kernels_test 80
  -*ManyUnevenTiles*:*AChainOfCalls*:*TheKernelBeforeWrites*)
# Of Hopper's kernels only the loop for groups is emulated.
nybble_add_emulated_test(conformance.sm_90 conformance_test 90 Groups.*:Experts.*)
nybble_add_emulated_test(kernels.sm_90 cuda_kernels_test 90 *InAGroup)

nybble_add_emulated_test(packing cuda_packing_test 80 *)
nybble_add_emulated_test(tuning cuda_tuning_test 80 *)

add_custom_target(emulated_tests
  DEPENDS conformance_test cuda_kernels_test cuda_packing_test cuda_tuning_test)

if(TARGET cuda_scaled_loop_test)
  nybble_add_emulated_test(scaled_loop cuda_scaled_loop_test 120 -*Fifty*)
  add_dependencies(emulated_tests cuda_scaled_loop_test)
endif()
if(TARGET example79_test)
  nybble_add_emulated_test(example79.sm_120 example79_test 120 *)
  nybble_add_device_test(emulated.example79.cpu example79_test cpu)
  add_dependencies(emulated_tests example79_test)
endif()
