find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_program(NYBBLE_XE_SIMULATE simulate NO_DEFAULT_PATH DOC "From scripts/xe-tools.sh"
  PATHS ${PROJECT_SOURCE_DIR}/.venv/xe/bin)

# nybble_add_xe_test(NAME COMMAND ... [SETTINGS NAME=value...])
function(nybble_add_xe_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "COMMAND;SETTINGS")
  add_test(NAME xe.${name} COMMAND ${test_COMMAND})
  set_tests_properties(xe.${name} PROPERTIES LABELS xe TIMEOUT 120 ENVIRONMENT "${test_SETTINGS}")
endfunction()

nybble_test_program(xe_choice_test choice_test.cpp)
nybble_device_test_program(xe_opencl_test opencl_test.cpp)
nybble_device_test_program(xe_driver_test driver_test.cpp)
foreach(program xe_opencl_test xe_driver_test)
  target_include_directories(${program} SYSTEM PRIVATE ${NYBBLE_OPENCL_HEADERS})
endforeach()
add_custom_target(xe_tests)
add_dependencies(xe_tests conformance_test xe_choice_test xe_driver_test xe_opencl_test)

# A GPU runs its own architecture, and skips those that it does not fit. A CPU runtime runs only
# forced ones. Xe2 has the engine of Xe-HPC, so it is not run again.
nybble_add_device_test(xe.gpu.conformance conformance_test xe)
nybble_add_device_test(xe.gpu.opencl xe_opencl_test xe)
foreach(architecture xe_hpc xe_hpg xe_lpg)
  if(architecture IN_LIST NYBBLE_XE_BUILT)
    nybble_add_device_test(xe.conformance.${architecture} conformance_test xe NYBBLE_XE_ARCH=${architecture})
  endif()
endforeach()
list(GET NYBBLE_XE_BUILT 0 first)
list(GET NYBBLE_XE_BUILT -1 last)
nybble_add_device_test(xe.opencl xe_opencl_test xe NYBBLE_XE_ARCH=${last})

nybble_add_xe_test(choice COMMAND xe_choice_test --gtest_brief=1
  SETTINGS NYBBLE_TEST_OCLOC=$<$<BOOL:${NYBBLE_OCLOC}>:${NYBBLE_OCLOC}>)
if(NYBBLE_BUILD_CLI)
  add_dependencies(xe_tests nybble_cli)
  nybble_add_xe_test(command COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_command.py
    SETTINGS NYBBLE=$<TARGET_FILE:nybble_cli>)
endif()
if(NYBBLE_BUILD_PYTHON)
  add_dependencies(xe_tests nybble_python)
  nybble_add_xe_test(python
    COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test_package.py
    SETTINGS PYTHONPATH=${PROJECT_BINARY_DIR}/python NYBBLE_XE_ARCH=${first})
endif()

if(NOT NYBBLE_OCLOC)
  return()
endif()
nybble_add_xe_test(isa COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check_isa.py
  ${NYBBLE_OCLOC} ${PROJECT_BINARY_DIR}/src/backend/xe ${NYBBLE_XE_BUILT})

# Each device that ocloc compiles for, and the two that break their families' rules.
set(devices mtl-h acm-g10 pvc bmg-g21 arl-h pvc-vg)
set(architectures xe_lpg xe_hpg xe_hpc xe2 xe_hpg xe_lpg)
foreach(device architecture IN ZIP_LISTS devices architectures)
  if(NYBBLE_XE_SIMULATE AND architecture IN_LIST NYBBLE_XE_PRECOMPILED)
    nybble_add_xe_test(driver.${device}
      COMMAND ${NYBBLE_XE_SIMULATE} ${device} $<TARGET_FILE:xe_driver_test> --gtest_brief=1
      SETTINGS NYBBLE_TEST_DEVICE=xe NYBBLE_REQUIRE_XE=1 NYBBLE_TEST_XE_ARCH=${architecture}
        CreateMultipleRootDevices=2
        NYBBLE_TEST_XE_IS_TARGET=$<STREQUAL:${device},${NYBBLE_DEVICE_${architecture}}>)
  endif()
endforeach()
if(NYBBLE_XE_SIMULATE AND xe2 IN_LIST NYBBLE_XE_PRECOMPILED)
  nybble_add_xe_test(driver.refusals
    COMMAND ${NYBBLE_XE_SIMULATE} bmg-g21 $<TARGET_FILE:xe_opencl_test> --gtest_filter=*.IsToldWhatCannotWork
    SETTINGS NYBBLE_TEST_DEVICE=xe NYBBLE_REQUIRE_XE=1)
endif()
