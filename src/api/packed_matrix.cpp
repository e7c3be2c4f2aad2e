#include "nybble/packed_matrix.hpp"

#include <cstdint>
#include <utility>

#include "api/backends.hpp"
#include "support/fail.hpp"

namespace nybble {

std::size_t packed_size(const MatrixSpec& spec, Device device) {
  spec.validate();
  return backend_for(device).packed_size(spec);
}

PackedMatrix::PackedMatrix(const MatrixSpec& spec, Device device, std::span<const std::byte> memory)
    : spec_(spec), device_(device) {
  const std::size_t size = packed_size(spec, device);
  require(memory.data() != nullptr, "the packed matrix's memory is null");
  require(memory.size() >= size, "the packed matrix's memory has ", memory.size(),
          " bytes; expected at least ", size);
  require(reinterpret_cast<std::uintptr_t>(memory.data()) % kAlignment == 0,
          "the packed matrix's memory is at ", static_cast<const void*>(memory.data()),
          "; expected an address aligned to ", kAlignment, " bytes");
  memory_ = memory.first(size);
}

PackedMatrix::PackedMatrix(const MatrixSpec& spec, Device device, Buffer memory)
    : PackedMatrix(spec, device, {static_cast<const std::byte*>(memory.data()), memory.size()}) {
  owned_ = std::move(memory);
}

PackedMatrix pack_into(const QuantizedMatrix& matrix, Device device, std::span<std::byte> memory,
                       const Context& context) {
  PackedMatrix packed(matrix.spec(), device, memory);
  backend_for(device).pack(matrix, memory.first(packed.size()), context);
  return packed;
}

PackedMatrix pack(const QuantizedMatrix& matrix, Device device, const Context& context) {
  const Buffer buffer(device, packed_size(matrix.spec(), device), context);
  pack_into(matrix, device, {static_cast<std::byte*>(buffer.data()), buffer.size()}, context);
  return {matrix.spec(), device, buffer};
}

QuantizedMatrix unpack(const PackedMatrix& matrix, const Context& context) {
  return backend_for(matrix.device()).unpack(matrix, context);
}

}  // namespace nybble
