# Decides whether to build the Xe back end, for which architectures, and which ahead of time.

set(NYBBLE_HAS_XE false)
set(NYBBLE_XE_BUILT "")
set(NYBBLE_XE_PRECOMPILED "")

# Each architecture's engine, and the device for which ocloc compiles it.
set(NYBBLE_XE_KNOWN xe_lpg xe_hpg xe_hpc xe2)
set(engines fma dpas8 dpas16 dpas16)
set(devices mtl-h acm-g10 pvc bmg-g21)
foreach(architecture engine device IN ZIP_LISTS NYBBLE_XE_KNOWN engines devices)
  set(NYBBLE_ENGINE_${architecture} ${engine})
  set(NYBBLE_DEVICE_${architecture} ${device})
endforeach()

string(TOUPPER "${NYBBLE_XE}" xe_wanted)
if(NOT xe_wanted)
  return()
endif()

find_path(NYBBLE_OPENCL_HEADERS CL/cl_ext.h DOC "The folder that holds Khronos's CL/")
if(NYBBLE_OPENCL_HEADERS)
  file(STRINGS ${NYBBLE_OPENCL_HEADERS}/CL/cl_ext.h recent REGEX CL_DEVICE_IP_VERSION_INTEL)
endif()
if(NOT recent)
  set(reason "no OpenCL headers of 2022 or later were found (Debian's package is opencl-c-headers)")
  nybble_give_up(NYBBLE_XE "Xe back end" STATUS "${reason}")
endif()

set(NYBBLE_HAS_XE true)
string(REPLACE "," ";" NYBBLE_XE_BUILT "${NYBBLE_XE_ARCHS}")
string(TOLOWER "${NYBBLE_XE_BUILT}" NYBBLE_XE_BUILT)
if(NOT NYBBLE_XE_BUILT)
  set(NYBBLE_XE_BUILT ${NYBBLE_XE_KNOWN})
endif()
list(REMOVE_DUPLICATES NYBBLE_XE_BUILT)

find_program(NYBBLE_OCLOC ocloc DOC "Intel's offline compiler; OFF leaves compiling to the driver")
foreach(architecture IN LISTS NYBBLE_XE_BUILT)
  if(NOT architecture IN_LIST NYBBLE_XE_KNOWN)
    message(FATAL_ERROR "NYBBLE_XE_ARCHS holds '${architecture}'; expected some of ${NYBBLE_XE_KNOWN}")
  endif()
  if(NYBBLE_OCLOC)
    # An ocloc that is too old for a device, or for these kernels, cannot answer this.
    execute_process(
      COMMAND ${NYBBLE_OCLOC} query CL_DEVICE_EXTENSIONS -device ${NYBBLE_DEVICE_${architecture}}
      WORKING_DIRECTORY ${PROJECT_BINARY_DIR} OUTPUT_VARIABLE extensions ERROR_QUIET)
    if(extensions MATCHES cl_intel_subgroups)
      list(APPEND NYBBLE_XE_PRECOMPILED ${architecture})
    endif()
  endif()
endforeach()
message(STATUS "nybble: Xe back end for ${NYBBLE_XE_BUILT}; ahead of time: ${NYBBLE_XE_PRECOMPILED}")
