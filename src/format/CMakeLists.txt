target_sources(nybble_objects PRIVATE
  code_stream.cpp
  dequantize.cpp
  format.cpp
  import/bitsandbytes.cpp
  import/field_reader.cpp
  import/float_rows.cpp
  import/ggml_blocks.cpp
  import/gptq_awq.cpp
  import/importer.cpp
  import/integer_rows.cpp
  import/source.cpp
  import/tensor.cpp
  quantize.cpp
  quantized_matrix.cpp
  random_matrix.cpp
  rearrange.cpp
  reference.cpp
  regroup.cpp
  scaled_view.cpp
  view.cpp)

# GCC vectorizes a choice between floats only if it may ignore their exception flags, and
# has not made branches of a chain of them.
set_source_files_properties(quantize.cpp TARGET_DIRECTORY nybble_objects PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-trapping-math;-fno-thread-jumps>")
