target_sources(nybble_objects PRIVATE
  code_stream.cpp
  dequantize.cpp
  format.cpp
  quantized_matrix.cpp
  random_matrix.cpp
  reference.cpp
  view.cpp)
