#pragma once

#include <cstddef>
#include <span>

#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"
#include "nybble/quantized_matrix.hpp"

namespace nybble {

/// The bytes that a matrix of this spec takes once packed for `device`.
NYBBLE_API std::size_t packed_size(const MatrixSpec& spec, Device device);

/// A weight in the order that a device's kernels load it: a spec, and one buffer that holds every
/// value and no address. The buffer may be copied elsewhere on the device, or overwritten with
/// that of another matrix of an equal spec, also under a captured CUDA graph. Its bytes mean
/// nothing to another version of nybble or another machine: do not store them.
class NYBBLE_API PackedMatrix {
 public:
  /// The alignment that memory from the caller must have.
  static constexpr std::size_t kAlignment = 64;

  /// Views packed bytes on `device` without owning them.
  PackedMatrix(const MatrixSpec& spec, Device device, std::span<const std::byte> memory);
  /// Shares a buffer that holds them.
  PackedMatrix(const MatrixSpec& spec, Device device, Buffer memory);

  [[nodiscard]] const MatrixSpec& spec() const { return spec_; }
  [[nodiscard]] std::int64_t rows() const { return spec_.rows; }
  [[nodiscard]] std::int64_t cols() const { return spec_.cols; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const std::byte* data() const { return memory_.data(); }
  [[nodiscard]] std::size_t size() const { return memory_.size(); }

 private:
  MatrixSpec spec_;
  Device device_;
  std::span<const std::byte> memory_;
  Buffer owned_;
};

/// Packs into memory that the result and its copies own.
NYBBLE_API PackedMatrix pack(const QuantizedMatrix& matrix, Device device = {},
                             const Context& context = {});

/// Packs into the caller's memory on `device`, of at least `packed_size` bytes, and views it.
NYBBLE_API PackedMatrix pack_into(const QuantizedMatrix& matrix, Device device,
                                  std::span<std::byte> memory, const Context& context = {});

/// The exact inverse of `pack`.
NYBBLE_API QuantizedMatrix unpack(const PackedMatrix& matrix, const Context& context = {});

}  // namespace nybble
