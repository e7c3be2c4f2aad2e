#pragma once

// An importer has two halves. The first checks types and shapes and reads no bulk data, so that
// opening a checkpoint can run it on every layer; the second copies the values.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "format/field_matrix.hpp"
#include "format/import/tensor.hpp"
#include "nybble/import.hpp"
#include "nybble/rearrange.hpp"

namespace nybble {

/// What an importer is given. A number and a tensor of one element can stand for each other.
struct Arguments {
  std::map<std::string, Tensor, std::less<>> tensors;
  NamedNumbers numbers;

  [[nodiscard]] std::optional<Tensor> find(std::string_view name) const;
  [[nodiscard]] const Tensor& tensor(std::string_view name) const;
  [[nodiscard]] std::optional<double> find_number(std::string_view name) const;
  /// A whole number from `least` to `kMaxDimension`, if it was given.
  [[nodiscard]] std::optional<int> find_integer(std::string_view name, int least = 1) const;
  [[nodiscard]] int integer(std::string_view name) const;
};

/// A weight whose tensors fit together. It refers to their memory.
struct PendingMatrix {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  /// The shard must lie within the weight.
  std::function<QuantizedMatrix(const Shard&, const Context&)> import;
  /// The whole weight in its tensors, if `Fields` can describe them. Reads little bulk data.
  std::function<std::optional<FieldMatrix>()> describe = [] { return std::nullopt; };
};

/// What a user gave for a convention, in lower case, after checking the names.
Arguments checked_arguments(std::string_view convention, const NamedTensors& tensors,
                            const NamedNumbers& numbers);

/// True for the tensors that a first half leaves unread, and that may therefore be on a GPU.
bool is_bulk(std::string_view tensor_name);

/// The first half of the importer that `from_tensors` calls `convention`.
PendingMatrix plan_import(std::string_view convention, const Arguments& arguments);

PendingMatrix plan_gptq(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_awq(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_pack_quantized(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_int8(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_matmul_nbits(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_bitsandbytes(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_microscaled(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_fp8(std::string_view convention, const Arguments& arguments);
PendingMatrix plan_ggml_blocks(std::string_view convention, const Arguments& arguments);

/// Whether `plan_ggml_blocks` knows the convention.
bool is_ggml_convention(std::string_view convention);

}  // namespace nybble
