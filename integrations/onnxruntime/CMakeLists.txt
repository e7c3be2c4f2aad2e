include(${CMAKE_CURRENT_SOURCE_DIR}/headers.cmake)
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  string(CONCAT reason
    "the headers of ONNX Runtime 1.24 or later were not found, and could not be downloaded. "
    "Name a folder that holds onnxruntime_c_api.h in ONNXRUNTIME_INCLUDE_DIR.")
  nybble_give_up(NYBBLE_ONNXRUNTIME "ONNX Runtime plugin" NOTICE "${reason}")
endif()

# Nothing of the runtime is linked: its functions arrive in a table.
add_library(nybble_onnxruntime MODULE kernel.cpp layer.cpp plugin.cpp provider.cpp)
target_include_directories(nybble_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(nybble_onnxruntime PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_onnxruntime PRIVATE nybble::nybble)
nybble_compile_by_folder(nybble_onnxruntime)
set_target_properties(nybble_onnxruntime PROPERTIES INSTALL_RPATH ${NYBBLE_ORIGIN})
install(TARGETS nybble_onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR})

# The package in the build tree finds it where a wheel has it.
if(TARGET nybble_python)
  get_target_property(package nybble_python LIBRARY_OUTPUT_DIRECTORY)
  file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${package}/lib SYMBOLIC)
endif()
