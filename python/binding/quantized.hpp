#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "array.hpp"
#include "nybble/quantized_tensors.hpp"

namespace nybble::python {

/// Python's `QuantizedMatrix`. One that is made of a GPU's tensors stays on that GPU.
class Quantized {
 public:
  explicit Quantized(QuantizedMatrix matrix) : values_(std::move(matrix)) {}

  /// Unless it is to `copy` them, it only refers to arrays on a GPU.
  static Quantized of_arrays(std::string_view convention,
                             const std::map<std::string, nb::handle>& arrays,
                             const NamedNumbers& numbers, bool copy);

  // None of these needs the GIL.

  [[nodiscard]] const MatrixSpec& spec() const;
  [[nodiscard]] std::int64_t rows() const { return spec().rows; }
  [[nodiscard]] std::int64_t cols() const { return spec().cols; }
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] QuantizedMatrix on_host() const;

  // Both wait for the device, so that the result may be used on any stream.

  [[nodiscard]] PackedMatrix packed_for(Device target) const;
  [[nodiscard]] PackedMatrix packed_into(Device target, std::span<std::byte> memory,
                                         const Context& context) const;

 private:
  explicit Quantized(PackedMatrix packed) : values_(std::move(packed)) {}
  Quantized(QuantizedTensors tensors, std::vector<Array> arrays)
      : values_(std::move(tensors)), arrays_(std::move(arrays)) {}

  std::variant<QuantizedMatrix, PackedMatrix, QuantizedTensors> values_;
  std::vector<Array> arrays_;  ///< Only kept alive.
};

std::vector<QuantizedMatrix> on_host(const std::vector<const Quantized*>& matrices);

/// The array's bytes in host memory: its own, or a copy that `staging` then holds.
const void* on_host(Array& array, Buffer& staging);

}  // namespace nybble::python
