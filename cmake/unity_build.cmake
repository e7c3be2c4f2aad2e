# Most sources take as long to parse their libraries' headers as to compile, so those of a folder
# are compiled as one. CMake leaves out any that has options of its own.

function(nybble_compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${NYBBLE_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
endfunction()
