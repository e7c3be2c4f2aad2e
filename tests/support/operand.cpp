#include "support/operand.hpp"

#include <algorithm>
#include <cstring>
#include <random>

namespace nybble::test {

// The last row has no gap, so that it meets the guard.
Operand::Operand(Device device, DType dtype, std::int64_t rows, std::int64_t cols,
                 Placement placement)
    : shape_{nullptr, dtype, rows, cols, cols + placement.gap},
      written_(rows == 0 ? 0 : ((rows * shape_.stride) - placement.gap) * size_of(dtype), kPoison),
      memory_(device, written_.size(), placement.shifted ? size_of(dtype) : 0) {}

void Operand::write(std::span<const float> values) {
  convert({values.data(), DType::f32, shape_.rows, shape_.cols}, over(written_.data()));
  memory_.write(written_);
}

void Operand::clear() {
  std::ranges::fill(written_, kPoison);
  memory_.write(written_);
}

MutableMatrixView Operand::over(void* data) const {
  MutableMatrixView view = shape_;
  view.data = data;
  return view;
}

std::vector<float> Operand::values() const {
  std::vector<float> values(shape_.rows * shape_.cols);
  convert(over(bytes().data()), {values.data(), DType::f32, shape_.rows, shape_.cols});
  return values;
}

bool Operand::is_intact_beyond(std::int64_t rows) const {
  Bytes now = bytes();
  const int size = size_of(shape_.dtype);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t start = row * shape_.stride * size;
    std::memcpy(&now[start], &written_[start], shape_.cols * size);
  }
  return now == written_ && memory_.surroundings_are_intact();
}

std::vector<float> gaussian(std::int64_t count, std::uint64_t seed) {
  // Drawing each value afresh would take longer than the products, so a pool is walked instead.
  constexpr std::size_t kPoolSize = 65537;
  static const std::vector<float> pool = [] {
    std::mt19937 engine(kPoolSize);
    std::normal_distribution<float> normal;
    std::vector<float> draws(kPoolSize);
    std::ranges::generate(draws, [&] { return normal(engine); });
    return draws;
  }();
  std::vector<float> values(count);
  std::size_t position = seed * 7919;
  std::ranges::generate(values, [&] { return pool[++position % kPoolSize]; });
  return values;
}

float rounded(float value, DType dtype) {
  float narrow = 0;
  convert({&value, DType::f32, 1, 1}, {&narrow, dtype, 1, 1});
  convert({&narrow, dtype, 1, 1}, {&value, DType::f32, 1, 1});
  return value;
}

}  // namespace nybble::test
