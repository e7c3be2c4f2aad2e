#include "timing/device_matrix.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

namespace nybble::cli {
namespace {

constexpr std::int64_t kPeriod = 262139;  // A prime.
constexpr std::int64_t kMostRowsCopiedWhole = 1024;
constexpr std::int64_t kSampledRows = 256;

/// Drawn once: a benchmark makes hundreds of matrices, each from its own window on these.
const std::vector<float>& normal_values() {
  static const std::vector<float> values = [] {
    std::mt19937 engine(1);
    std::normal_distribution<float> normal;
    std::vector<float> drawn(2 * kPeriod);
    std::ranges::generate(drawn, [&] { return normal(engine); });
    return drawn;
  }();
  return values;
}

std::byte* bytes_of(const Buffer& memory) { return static_cast<std::byte*>(memory.data()); }

std::int64_t sampled_rows(std::int64_t rows) {
  return rows <= kMostRowsCopiedWhole ? rows : kSampledRows;
}

std::int64_t sampled_row(std::int64_t index, std::int64_t rows) {
  return rows <= kMostRowsCopiedWhole ? index : index * (rows - 1) / (kSampledRows - 1);
}

}  // namespace

std::size_t scaled_bytes(const ScaledView& view) {
  return aligned(view.rows * view.stride) + (view.scale_count() * view.format.scale_bytes());
}

MutableScaledView placed(MutableScaledView view, void* memory) {
  view.codes = memory;
  view.scales = static_cast<std::byte*>(memory) + aligned(view.rows * view.stride);
  return view;
}

void copy_scaled_row(const ScaledView& from, std::int64_t from_row, const MutableScaledView& to,
                     std::int64_t to_row) {
  std::memcpy(static_cast<std::byte*>(to.codes) + (to_row * to.stride),
              static_cast<const std::byte*>(from.codes) + (from_row * from.stride), to.row_bytes());
  const int size = to.format.scale_bytes();
  for (std::int64_t group = 0; group < to.groups(); ++group) {
    std::memcpy(
        static_cast<std::byte*>(to.scales) + (to.scale_index(to_row, group) * size),
        static_cast<const std::byte*>(from.scales) + (from.scale_index(from_row, group) * size),
        size);
  }
}

void replicate(Device device, const Buffer& memory, std::size_t prefix) {
  for (std::size_t done = prefix; done < memory.size(); done *= 2) {
    copy(device, bytes_of(memory) + done, memory.data(), std::min(done, memory.size() - done));
  }
}

DeviceMatrix::DeviceMatrix(Device device, DType dtype, std::int64_t rows, std::int64_t cols)
    : device_(device),
      memory_(device, rows * cols * size_of(dtype)),
      view_{memory_.data(), dtype, rows, cols} {}

DeviceMatrix::DeviceMatrix(const MutableScaledView& shape)
    : device_(shape.device),
      memory_(device_, scaled_bytes(shape)),
      scaled_(placed(shape, memory_.data())) {}

DeviceMatrix DeviceMatrix::gaussian(Device device, DType dtype, std::int64_t rows,
                                    std::int64_t cols, std::uint64_t seed) {
  constexpr std::uint64_t kWindowStep = 100003;
  const std::int64_t count = std::min(rows * cols, kPeriod);
  const DeviceMatrix pattern(Device{}, dtype, 1, count);
  convert({&normal_values()[seed * kWindowStep % kPeriod], DType::f32, 1, count}, pattern.view_);

  DeviceMatrix matrix(device, dtype, rows, cols);
  matrix.fill_with(pattern.memory_.data(), pattern.memory_.size());
  return matrix;
}

void DeviceMatrix::poison() const {
  const std::vector<std::uint8_t> all_ones(4096, 0xFF);
  fill_with(all_ones.data(), all_ones.size());
}

DeviceMatrix DeviceMatrix::sample() const {
  if (scaled_) return sample_scaled(*scaled_);
  DeviceMatrix host(Device{}, view_.dtype, sampled_rows(view_.rows), view_.cols);
  if (host.view_.rows == view_.rows) {
    copy(device_, host.memory_.data(), memory_.data(), memory_.size());
    return host;
  }
  const std::int64_t row_bytes = view_.cols * size_of(view_.dtype);
  for (std::int64_t i = 0; i < kSampledRows; ++i) {
    const std::int64_t row = sampled_row(i, view_.rows);
    copy(device_, bytes_of(host.memory_) + i * row_bytes, bytes_of(memory_) + row * row_bytes,
         row_bytes);
  }
  return host;
}

DeviceMatrix DeviceMatrix::sample_scaled(const MutableScaledView& view) const {
  const Buffer whole(Device{}, memory_.size());
  copy(device_, whole.data(), memory_.data(), memory_.size());
  MutableScaledView shape = {
      .format = view.format, .rows = sampled_rows(view.rows), .cols = view.cols};
  shape.global = view.global;
  DeviceMatrix host(shape);
  host.poison();
  for (std::int64_t i = 0; i < shape.rows; ++i) {
    copy_scaled_row(placed(view, whole.data()), sampled_row(i, view.rows),
                    placed(shape, host.memory_.data()), i);
  }
  return host;
}

bool DeviceMatrix::has_same_bits(const DeviceMatrix& other) const {
  return memory_.size() == other.memory_.size() &&
         std::memcmp(memory_.data(), other.memory_.data(), memory_.size()) == 0;
}

void DeviceMatrix::fill_with(const void* pattern, std::size_t size) const {
  copy(device_, memory_.data(), pattern, std::min(size, memory_.size()));
  replicate(device_, memory_, size);
}

}  // namespace nybble::cli
