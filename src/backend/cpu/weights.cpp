#include <algorithm>
#include <cstring>

#include "backend/cpu/kernels.hpp"

namespace nybble::cpu {
namespace {

/// Whole steps and tiles, in as few slabs as `most` allows. A slab is prefetched during the one
/// before, so a short slab would leave too little time for a long one.
int even_slab_cols(std::int64_t cols, const Format& format, int most) {
  const int unit = std::max(step_cols_of(format), kRunSlots);
  return static_cast<int>(round_up(ceil_div(cols, ceil_div(cols, most)), unit));
}

}  // namespace

Weights::Weights(const PackedMatrix& matrix, int lanes, int max_slab_cols)
    : data(matrix.data()),
      layout(matrix.spec(), CpuTileMap(lanes, matrix.spec().format.bits).shape()),
      slab_cols(even_slab_cols(layout.padded_cols(), format(), max_slab_cols)),
      step_cols(step_cols_of(format())),
      has_zeros(cpu::has_zeros(format())),
      has_biases(format().offset != Offset::none && format().offset != Offset::zero_point) {
  if (format().has_code_table())
    std::memcpy(values.data(), data + layout.code_table, sizeof values);
  switch (format().code) {
    case Code::integer:
      zero = format().offset == Offset::none ? 1 << (format().bits - 1) : 0;
      for (int code = 0; float& value : values) value = static_cast<float>(code++ - zero);
      return;
    case Code::e2m1:
      std::copy_n(code_values(Code::e2m1).begin(), values.size(), values.begin());
      unit = 0.5F;
      zero = 12;
      break;
    case Code::iq4: zero = 128; break;
    default: return;
  }
  for (std::size_t code = 0; code < bytes.size(); ++code)
    bytes[code] = static_cast<std::uint8_t>(static_cast<int>(values[code] / unit) + zero);
}

}  // namespace nybble::cpu
