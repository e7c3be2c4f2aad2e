# No file here gets instruction-set flags: see vector/target.hpp.
set(paths generic)
if(NOT NYBBLE_FORCE_GENERIC)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND paths avx2 avxvnni avx512 avx512bf16)
    if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
      list(APPEND paths amx)
    endif()
    set(family NYBBLE_X86_PATHS)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    list(APPEND paths neon dotprod i8mm)
    set(family NYBBLE_ARM_PATHS)
  endif()
endif()
set(NYBBLE_CPU_PATHS ${paths} CACHE INTERNAL "The CPU paths that this build holds")

list(TRANSFORM paths REPLACE "(.+)" "paths/\\1.cpp" OUTPUT_VARIABLE path_sources)
target_sources(nybble_objects PRIVATE
  backend.cpp choice.cpp driver.cpp groups.cpp minifloats.cpp pass.cpp paths.cpp scaled.cpp
  weights.cpp ${path_sources})
set_source_files_properties(paths.cpp TARGET_DIRECTORY nybble_objects
  PROPERTIES COMPILE_DEFINITIONS "${family}")
# The loops unroll themselves, so -O3 only compiles slower, and unoptimized they are unusable.
# Tracking their variables for a debugger would take minutes, so they get line numbers alone.
set(path_options -O2 $<$<CONFIG:Debug,RelWithDebInfo>:-g1>)
# GCC ignores `flatten` on a function that it has cloned, and Clang's reaches only one call deep.
list(APPEND path_options "$<$<CXX_COMPILER_ID:GNU>:-fno-ipa-sra;-fno-ipa-cp>"
  "$<$<CXX_COMPILER_ID:Clang,AppleClang>:-mllvm;-inline-threshold=10000>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # In unrolled bodies, alias queries take a third of the compile time and gain nothing.
  list(APPEND path_options
    --param=dse-max-alias-queries-per-store=16 --param=sccvn-max-alias-queries-per-access=200)
endif()
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  # With these checks in every unrolled copy, one file takes over ten minutes.
  list(APPEND path_options -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
endif()
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # There GCC aligns the stack to only 16 bytes, yet spills wider vectors with aligned moves. It
  # also warns of vector results by the file's target, and not by the function's.
  list(APPEND path_options -Wa,-muse-unaligned-vector-move -Wno-psabi)
endif()
set_source_files_properties(${path_sources} TARGET_DIRECTORY nybble_objects
  PROPERTIES COMPILE_OPTIONS "${path_options}")
