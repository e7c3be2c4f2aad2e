# Leaves the file of a part that cannot be built. That is an error unless its option is AUTO, and
# then a message of that level.
macro(nybble_give_up option part level reason)
  string(TOUPPER "${${option}}" wanted)
  if(NOT wanted STREQUAL "AUTO")
    message(FATAL_ERROR "${option} is ON, but ${reason}")
  endif()
  message(${level} "nybble: no ${part}, as ${reason}")
  return()
endmacro()
