# Sets ONNXRUNTIME_INCLUDE_DIR to a folder with ONNX Runtime's headers, of version 1.24 or later,
# or to a false value. Its Python package has none, and its source archive is large, so what the
# system lacks is downloaded file by file.

set(release 1.24.2)
# The plugin needs the first two, and the tests of the C++ example the rest.
set(headers c_api ep_c_api cxx_api cxx_inline float16)
list(TRANSFORM headers REPLACE ".+" "onnxruntime_\\0.h")
set(hashes
  9ed0d7054a4e74249467365b25b415d36f51a44a6349e2a994a1812e4723d1e2
  e94ac3490697bdb107844fa9d403952ee7136134132a057eae5c1207b57ce352
  5eb8809db561261210ffcafcf9823873f0603fd799542797b6b728bb3f75e5f6
  022f4559009a35b157bc05a1aae9a59a2603a17e535d9410a49d0f9187f18039
  88b242845d25981633a0bbd1c148e273cf8bfb016ea3f57c4af41a06530f72b0)
set(in_source include/onnxruntime/core/session)
set(downloads ${CMAKE_CURRENT_BINARY_DIR}/_deps)

function(nybble_find_recent_headers)
  find_path(folder onnxruntime_ep_c_api.h NO_CACHE
    PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  if(folder)
    file(STRINGS ${folder}/onnxruntime_c_api.h version REGEX "^#define ORT_API_VERSION ")
    string(REGEX MATCH "[0-9]+" version "${version}")
    if(version GREATER_EQUAL 24)
      set(ONNXRUNTIME_INCLUDE_DIR ${folder} PARENT_SCOPE)
    endif()
  endif()
endfunction()

function(nybble_accept_pinned_headers)
  foreach(header hash IN ZIP_LISTS headers hashes)
    set(found "")
    if(EXISTS ${downloads}/${in_source}/${header})
      file(SHA256 ${downloads}/${in_source}/${header} found)
    endif()
    if(NOT found STREQUAL hash)
      return()
    endif()
  endforeach()
  set(ONNXRUNTIME_INCLUDE_DIR ${downloads}/${in_source} PARENT_SCOPE)
endfunction()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  nybble_find_recent_headers()
endif()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  nybble_accept_pinned_headers()
endif()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  foreach(header IN LISTS headers)
    file(DOWNLOAD
      https://raw.githubusercontent.com/microsoft/onnxruntime/v${release}/${in_source}/${header}
      ${downloads}/${in_source}/${header} TLS_VERIFY ON TIMEOUT 30 STATUS status)
    if(NOT status MATCHES "^0;")
      break()
    endif()
  endforeach()
  nybble_accept_pinned_headers()
endif()

# For networks that reach package registries but not GitHub: conda-forge has the same files.
find_program(micromamba micromamba NO_CACHE)
if(NOT ONNXRUNTIME_INCLUDE_DIR AND micromamba)
  file(REMOVE_RECURSE ${downloads})
  execute_process(OUTPUT_QUIET COMMAND
    ${micromamba} create --yes --quiet --prefix ${downloads} --no-deps
    --override-channels --channel conda-forge onnxruntime-cpp=${release}=*cpu)
  nybble_accept_pinned_headers()
endif()
