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

}  // namespace

void replicate(Device device, const Buffer& memory, std::size_t prefix) {
  for (std::size_t done = prefix; done < memory.size(); done *= 2) {
    copy(device, bytes_of(memory) + done, memory.data(), std::min(done, memory.size() - done));
  }
}

DeviceMatrix::DeviceMatrix(Device device, DType dtype, std::int64_t rows, std::int64_t cols)
    : device_(device),
      memory_(device, rows * cols * size_of(dtype)),
      view_{memory_.data(), dtype, rows, cols} {}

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
  const bool whole = view_.rows <= kMostRowsCopiedWhole;
  DeviceMatrix host(Device{}, view_.dtype, whole ? view_.rows : kSampledRows, view_.cols);
  if (whole) {
    copy(device_, host.memory_.data(), memory_.data(), memory_.size());
    return host;
  }
  const std::int64_t row_bytes = view_.cols * size_of(view_.dtype);
  for (std::int64_t i = 0; i < kSampledRows; ++i) {
    const std::int64_t row = i * (view_.rows - 1) / (kSampledRows - 1);
    copy(device_, bytes_of(host.memory_) + i * row_bytes, bytes_of(memory_) + row * row_bytes,
         row_bytes);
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
