target_sources(nybble_objects PRIVATE
  checkpoint.cpp
  compressed_tensors.cpp
  config.cpp
  gguf.cpp
  json.cpp
  layer.cpp
  model_files.cpp
  quantize_checkpoint.cpp
  safetensors.cpp
  safetensors_layers.cpp)

FetchContent_MakeAvailable(nlohmann_json)
target_link_libraries(nybble_objects PRIVATE nlohmann_json::nlohmann_json)

# These files handle names and headers, not weights, and would compile far longer for no gain.
set_source_files_properties(compressed_tensors.cpp config.cpp gguf.cpp layer.cpp model_files.cpp
  quantize_checkpoint.cpp safetensors.cpp safetensors_layers.cpp
  TARGET_DIRECTORY nybble_objects PROPERTIES
  COMPILE_OPTIONS $<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU,Clang,AppleClang>>:-O1>)
