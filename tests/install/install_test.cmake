# Installs a build, moves the copy, and uses it as an outside project would.

function(run)
  execute_process(COMMAND ${ARGV} OUTPUT_VARIABLE text ERROR_VARIABLE text RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${ARGV} ended with ${failed}:\n${text}")
  endif()
  set(output "${text}" PARENT_SCOPE)
endfunction()

load_cache(${BUILD} READ_WITH_PREFIX "" CMAKE_GENERATOR CMAKE_NM CMAKE_C_COMPILER CMAKE_CXX_COMPILER
  CMAKE_C_FLAGS CMAKE_CXX_FLAGS BUILD_SHARED_LIBS NYBBLE_BUILD_CLI)
set(prefix ${WORK}/moved)
file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/installed)
file(RENAME ${WORK}/installed ${prefix})

set(strict "-Wall -Wextra -pedantic -Werror")
run(${CMAKE_COMMAND} -S ${SOURCE}/examples -B ${WORK}/examples -G ${CMAKE_GENERATOR}
  -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON
  -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER} "-DCMAKE_C_FLAGS=${CMAKE_C_FLAGS} -std=c99 ${strict}"
  -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS} ${strict}")
run(${CMAKE_COMMAND} --build ${WORK}/examples)
run(${WORK}/examples/linear_layer)
run(${WORK}/examples/linear_layer_c)
if(NOT output STREQUAL "100 232 364\n")
  message(FATAL_ERROR "The C example printed ${output}")
endif()
if(NYBBLE_BUILD_CLI)
  run(${prefix}/bin/nybble info)
endif()

# The C++ in these pages needs files or a GPU, so it is only compiled.
set(functions "")
foreach(page api formats xe)
  file(READ ${SOURCE}/docs/${page}.md text)
  if(NOT text MATCHES "```cpp\n([^`]+)```")
    message(FATAL_ERROR "docs/${page}.md has no C++")
  endif()
  string(APPEND functions "void ${page}_page() {\n${CMAKE_MATCH_1}}\n")
endforeach()
configure_file(${CMAKE_CURRENT_LIST_DIR}/snippet.cpp.in ${WORK}/snippet.cpp @ONLY)
run(${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${prefix}/include ${WORK}/snippet.cpp)

if(NOT BUILD_SHARED_LIBS OR NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

# The library exports each function of nybble.h, and no name that the public headers lack.
file(GLOB_RECURSE library ${prefix}/libnybble.so)
run(${CMAKE_NM} --dynamic --defined-only --demangle ${library})
set(symbols "${output}")
file(GLOB headers ${prefix}/include/nybble/*)
run(${CMAKE_COMMAND} -E cat ${headers})
set(declarations "${output}")

string(REGEX MATCHALL "NYBBLE_API [a-z_ *]+ nybble_[a-z_]+" c_functions "${declarations}")
list(TRANSFORM c_functions REPLACE "^.* " "")
foreach(name IN LISTS c_functions)
  if(NOT symbols MATCHES " ${name}\n")
    message(SEND_ERROR "The library does not export ${name}")
  endif()
endforeach()

string(REGEX MATCHALL "[^\n]+" symbols "${symbols}")
foreach(symbol IN LISTS symbols)
  set(name "nothing")
  if(symbol MATCHES "^[0-9a-f]+ . ([a-z ]+ for )?(nybble::)?([A-Za-z0-9_]+)")
    set(name ${CMAKE_MATCH_3})
  endif()
  if(NOT symbol MATCHES " nybble" OR NOT declarations MATCHES "NYBBLE_API[^(;]* ${name}[ (]")
    message(SEND_ERROR "The library exports what is no part of its API: ${symbol}")
  endif()
endforeach()
