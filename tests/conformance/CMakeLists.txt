nybble_device_test_program(conformance_test
  allocation_count.cpp groups_test.cpp pitfalls_test.cpp products_test.cpp promises_test.cpp
  scaled_test.cpp)

foreach(path IN LISTS NYBBLE_CPU_PATHS)
  nybble_add_device_test(conformance.cpu.${path} conformance_test cpu NYBBLE_CPU_ISA=${path})
endforeach()

nybble_add_device_test(conformance.cuda conformance_test cuda)
if(NYBBLE_HAS_CUDA)
  # sm_89 runs what sm_86 does.
  foreach(arch 75 80 86 100 120)
    nybble_add_device_test(conformance.cuda.sm_${arch} conformance_test cuda NYBBLE_CUDA_ARCH=${arch})
  endforeach()
endif()
