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
