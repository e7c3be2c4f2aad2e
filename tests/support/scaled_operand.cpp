#include "support/scaled_operand.hpp"

#include <algorithm>
#include <cstring>

namespace nybble::test {
namespace {

MutableScaledView shape_of(const Scaling& scaling, std::int64_t rows, std::int64_t cols, int gap) {
  MutableScaledView view = {.format = Format::parse(scaling.format), .rows = rows, .cols = cols};
  view.stride += gap;
  view.layout = scaling.layout;
  return view;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Scaling& scaling) {
  out << scaling.format << (scaling.layout == ScaleLayout::swizzled ? ",swizzled" : "");
  if (scaling.global != 1) out << (scaling.divides ? '/' : '*') << scaling.global;
  return out << (scaling.global_on_device ? ",on device" : "");
}

ScaledOperand::ScaledOperand(Device device, const Scaling& scaling, std::int64_t rows,
                             std::int64_t cols, Placement placement)
    : view_(shape_of(scaling, rows, cols, placement.gap)),
      codes_(rows == 0 ? 0 : (rows * view_.stride) - placement.gap, kPoison),
      scales_(view_.scale_count() * view_.format.scale_bytes(), kPoison),
      device_codes_(device, codes_.size(), placement.shifted ? 1 : 0),
      device_scales_(device, scales_.size(), placement.shifted ? view_.format.scale_bytes() : 0),
      device_global_(device, sizeof(float)),
      global_(scaling.global) {
  view_.codes = device_codes_.span().data();
  view_.scales = device_scales_.span().data();
  view_.device = device;
  view_.global = {.value = scaling.global, .divides = scaling.divides};
  if (!scaling.global_on_device) return;
  device_global_.write(std::as_bytes(std::span(&global_, 1)));
  view_.global = {1, reinterpret_cast<const float*>(device_global_.span().data()), scaling.divides};
}

void ScaledOperand::write(const QuantizedMatrix& matrix) {
  const Planes& planes = matrix.planes();
  const int size = view_.format.scale_bytes();
  const int last_bits = static_cast<int>(view_.cols * view_.format.bits % 8);
  for (std::int64_t row = 0; row < view_.rows; ++row) {
    std::byte* codes = &codes_[row * view_.stride];
    std::memcpy(codes, &planes.codes[row * matrix.spec().code_stride()], view_.row_bytes());
    if (last_bits != 0) codes[view_.row_bytes() - 1] |= kPoison << last_bits;
    for (std::int64_t group = 0; group < view_.groups(); ++group) {
      std::memcpy(&scales_[view_.scale_index(row, group) * size],
                  &planes.scales[((row * view_.groups()) + group) * size], size);
    }
  }
  device_codes_.write(codes_);
  device_scales_.write(scales_);
}

void ScaledOperand::clear() {
  device_codes_.write(Bytes(codes_.size(), kPoison));
  device_scales_.write(Bytes(scales_.size(), kPoison));
}

MutableScaledView ScaledOperand::fetch() {
  std::ranges::copy(device_codes_.read(), codes_.begin());
  std::ranges::copy(device_scales_.read(), scales_.begin());
  MutableScaledView host = view_;
  host.codes = codes_.data();
  host.scales = scales_.data();
  host.global = {.value = global_, .divides = view_.global.divides};
  host.device = {};
  return host;
}

Bytes ScaledOperand::bytes() const {
  Bytes both = device_codes_.read();
  const Bytes scales = device_scales_.read();
  both.insert(both.end(), scales.begin(), scales.end());
  return both;
}

bool ScaledOperand::holds_only(std::int64_t rows) {
  Bytes codes = device_codes_.read();
  Bytes scales = device_scales_.read();
  const int size = view_.format.scale_bytes();
  for (std::int64_t row = 0; row < view_.rows; ++row) {
    if (row < rows) std::fill_n(&codes[row * view_.stride], view_.row_bytes(), kPoison);
    for (std::int64_t group = 0; group < view_.groups(); ++group) {
      const std::span scale(&scales[view_.scale_index(row, group) * size], size);
      if (row >= rows && !is_poison(scale)) return false;
      std::ranges::fill(scale, std::byte{0});
    }
  }
  return is_poison(codes) && std::ranges::count(scales, std::byte{0}) == std::ssize(scales) &&
         device_codes_.surroundings_are_intact() && device_scales_.surroundings_are_intact();
}

}  // namespace nybble::test
