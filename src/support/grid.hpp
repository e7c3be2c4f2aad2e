#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>
#include <span>

namespace nybble {

/// A typed row-major view of a matrix, bounds-checked in debug builds.
template <class T>
class Grid {
 public:
  constexpr Grid(T* data, std::int64_t rows, std::int64_t cols, std::int64_t stride)
      : data_(data), rows_(rows), cols_(cols), stride_(stride) {}
  /// Cuts `elements` into `rows` equal rows.
  constexpr Grid(std::span<T> elements, std::int64_t rows)
      : Grid(elements.data(), rows, std::ssize(elements) / rows, std::ssize(elements) / rows) {}

  [[nodiscard]] constexpr std::int64_t rows() const { return rows_; }
  [[nodiscard]] constexpr std::int64_t cols() const { return cols_; }
  [[nodiscard]] constexpr std::int64_t stride() const { return stride_; }

  /// `count` rows, from `first` on and `step` apart.
  [[nodiscard]] constexpr Grid band(std::int64_t first, std::int64_t count,
                                    std::int64_t step = 1) const {
    assert(first >= 0 && first + ((count - 1) * step) < rows_);
    return {data_ + (first * stride_), count, cols_, stride_ * step};
  }

  constexpr T& operator()(std::int64_t row, std::int64_t col) const {
    assert(row >= 0 && row < rows_ && col >= 0 && col < cols_);
    return data_[(row * stride_) + col];
  }
  [[nodiscard]] constexpr std::span<T> row(std::int64_t row) const {
    assert(row >= 0 && row < rows_);
    return {data_ + (row * stride_), static_cast<std::size_t>(cols_)};
  }

 private:
  T* data_;
  std::int64_t rows_;
  std::int64_t cols_;
  std::int64_t stride_;
};

/// Element `index` of an array of T that may have any alignment.
template <class T>
T load(const void* array, std::int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store(void* array, std::int64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(array) + (index * sizeof(T)), &value, sizeof(T));
}

/// Copies `size` bytes, which are usually `kUsual`: those few then move without a call.
template <std::size_t kUsual>
void copy_mostly(void* to, const void* from, std::size_t size) {
  if (size == kUsual) {
    std::memcpy(to, from, kUsual);
  } else {
    std::memcpy(to, from, size);
  }
}

}  // namespace nybble
