# Unoptimized, a source takes longer to parse its libraries' headers than to compile.

function(nybble_precompile_headers target)
  if(NYBBLE_PRECOMPILED_HEADERS)
    set(headers algorithm array cmath filesystem functional map memory optional span sstream vector ${ARGN})
    list(TRANSFORM headers REPLACE ".+" "<\\0>")
    target_precompile_headers(${target} PRIVATE ${headers})
  endif()
endfunction()
