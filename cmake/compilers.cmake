# Refuses a compiler that is too old, before it can fail with a less helpful message.

set(least_GNU 16)
set(least_Clang 22)
if(CMAKE_CROSSCOMPILING)
  set(least_GNU 15)  # The newest that conda-forge has as a cross-compiler.
endif()
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${least_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "nybble needs GCC ${least_GNU} or Clang ${least_Clang}, but "
    "${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to another.")
endif()
