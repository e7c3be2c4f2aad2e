#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "nybble/context.hpp"
#include "nybble/device.hpp"
#include "nybble/export.h"
#include "nybble/import.hpp"
#include "nybble/packed_matrix.hpp"

namespace nybble {

/// A weight that is already quantized, in tensors that stay the caller's. Packing it gives the
/// bytes that packing `from_tensors` gives, but a CUDA GPU does that in its own memory, and takes
/// hardly any beyond the result. The tensors must not change until packing has ended.
class NYBBLE_API QuantizedTensors {
 public:
  /// Takes what `from_tensors` takes, but each tensor may also be in the memory of a CUDA `device`.
  /// It waits for the context's stream to read the few values that decide the spec.
  QuantizedTensors(std::string_view convention, const NamedTensors& tensors,
                   const NamedNumbers& numbers, Device device, const Context& context = {});

  [[nodiscard]] const MatrixSpec& spec() const;
  [[nodiscard]] Device device() const { return device_; }
  /// False if the host imported a copy instead; docs/formats.md says when.
  [[nodiscard]] bool is_in_place() const;

 private:
  friend NYBBLE_API PackedMatrix pack_into(const QuantizedTensors&, std::span<std::byte>,
                                           const Context&);
  struct State;

  Device device_;
  std::shared_ptr<const State> state_;
};

// Both pack for the tensors' device. They wait for earlier work on the context's stream, and may
// return before their own has ended.

/// Packs into memory that the result and its copies own.
NYBBLE_API PackedMatrix pack(const QuantizedTensors& tensors, const Context& context = {});

/// Packs into the caller's memory, of at least `packed_size` bytes and apart from the tensors.
NYBBLE_API PackedMatrix pack_into(const QuantizedTensors& tensors, std::span<std::byte> memory,
                                  const Context& context = {});

}  // namespace nybble
