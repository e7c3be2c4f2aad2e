#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "format/code_stream.hpp"
#include "format/code_tables.hpp"
#include "format/element.hpp"
#include "nybble/quantized_matrix.hpp"
#include "support/arithmetic.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

constexpr float kLargestWeight = 0.05F;

/// Fills planes with numbers that depend on the seed alone, not on the standard library.
class RandomPlanes {
 public:
  RandomPlanes(const MatrixSpec& spec, const MutablePlanes& planes, std::uint64_t seed)
      : spec_(spec), format_(spec.format), planes_(planes), engine_(seed) {}

  void fill_shared() {
    if (format_.has_code_table()) {
      std::ranges::copy(format_.code == Code::iq4 ? kIq4Table : kNf4Table,
                        planes_.code_table.begin());
    }
    if (format_.code == Code::table) shuffle(planes_.code_table);
    for (float& entry : planes_.nested_table) entry = uniform(-1, 1);
    for (float& scale : planes_.nested_scales) scale = step() * uniform(0.25F, 0.5F);
    for (float& offset : planes_.nested_offset) offset = step();
    for (float& factor : planes_.row_factors) factor = uniform(0.5F, 2);
    if (spec_.permuted_cols != 0) {
      std::ranges::fill(planes_.permutation, -1);
      std::iota(planes_.permutation.begin(), planes_.permutation.begin() + spec_.cols, 0);
      shuffle(planes_.permutation);
    }
  }

  void fill_codes(std::int64_t row) {
    std::vector<std::uint8_t> codes(round_up(spec_.stored_cols(), 32));
    const std::uint64_t mask = 0x0101010101010101ULL * ((1U << format_.bits) - 1);
    for (std::int64_t i = 0; i < std::ssize(codes) / 8; ++i) {
      store<std::uint64_t>(codes.data(), i, engine_() & mask);
    }
    if (format_.code == Code::e4m3 || format_.code == Code::e5m2) {
      const unsigned largest = minifloat_of(format_.code)->largest_code();
      for (std::uint8_t& code : codes) code = (code & 0x7FU) > largest ? code - 4 : code;
    }
    std::fill(codes.begin() + spec_.stored_cols(), codes.end(), 0);
    for (std::int64_t k = 0; k < spec_.permuted_cols; ++k) {
      if (planes_.permutation[k] < 0) codes[k] = 0;
    }
    compress_codes(codes, format_.bits, Grid(planes_.codes, spec_.rows).row(row));
  }

  void fill_groups(std::int64_t row) {
    for (std::int64_t i = row * spec_.blocks(); i < (row + 1) * spec_.blocks(); ++i) {
      const float unit = step() * uniform(0.5F, 1) / static_cast<float>(largest_sub_scale());
      planes_.block_scales[i] = encode_f16(unit);
      if (format_.offset == Offset::block_min) planes_.block_mins[i] = encode_f16(unit * middle());
    }
    for (std::int64_t i = row * spec_.groups(); i < (row + 1) * spec_.groups(); ++i) {
      const bool negative = format_.offset == Offset::none && below(2) == 0;
      const float scale = step() * uniform(0.25F, 1) * (negative ? -1.0F : 1.0F);
      fill_scale(i, scale);
      fill_offset(i, scale);
    }
  }

 private:
  std::uint64_t below(std::uint64_t limit) { return engine_() % limit; }
  float uniform(float low, float high) {
    return low + ((high - low) * static_cast<float>(engine_() >> 40) * 0x1p-24F);
  }
  template <class T>
  void shuffle(std::span<T> items) {
    for (std::size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
  }

  [[nodiscard]] float middle() const { return static_cast<float>(1 << (format_.bits - 1)); }
  [[nodiscard]] int largest_sub_scale() const {
    return format_.scale == Scale::block_uint4 ? 15 : 63;
  }
  /// The scale that takes the largest code to the largest weight.
  [[nodiscard]] float step() const {
    if (const Minifloat* minifloat = minifloat_of(format_.code)) {
      return kLargestWeight / minifloat->decode(minifloat->largest_code());
    }
    if (format_.code == Code::integer) return kLargestWeight / middle();
    return format_.code == Code::iq4 ? kLargestWeight / 127 : kLargestWeight;
  }

  void fill_scale(std::int64_t index, float scale) {
    if (is_float(format_.scale)) {
      store_float(planes_.scales.data(), dtype_of(format_.scale), index, scale);
      return;
    }
    std::uint64_t byte = below(256);
    if (format_.scale == Scale::e4m3) byte = 1 + below(16);  // Subnormals among them.
    if (format_.scale == Scale::e8m0) byte = 127 + std::ilogb(scale);
    if (format_.scale == Scale::block_int8) byte = (16 + below(48)) * (scale < 0 ? 255 : 1);
    planes_.scales[index] = static_cast<std::uint8_t>(byte);
  }

  void fill_offset(std::int64_t index, float scale) {
    if (format_.offset_bytes() == 0) return;
    if (format_.offset == Offset::zero_point || format_.offset == Offset::block_min) {
      const int limit = format_.offset == Offset::zero_point ? 1 << format_.bits : 64;
      planes_.offsets[index] = static_cast<std::uint8_t>(below(limit));
      return;
    }
    const float zero = middle() * uniform(0.5F, 1.5F);
    store_float(planes_.offsets.data(), dtype_of(format_.scale), index,
                format_.offset == Offset::bias ? -zero * scale : zero);
  }

  MatrixSpec spec_;
  Format format_;
  MutablePlanes planes_;
  std::mt19937_64 engine_;
};

void repeat_shared_scales(const MatrixSpec& spec, const MutablePlanes& planes) {
  const Grid scales(planes.scales, spec.rows);
  for (std::int64_t row = 0; row < spec.rows; ++row) {
    if (row % spec.format.scale_rows != 0)
      std::ranges::copy(scales.row(row - 1), scales.row(row).begin());
  }
}

}  // namespace

QuantizedMatrix random_matrix(const MatrixSpec& spec, std::uint64_t seed) {
  return {spec, [&](const MutablePlanes& planes) {
            RandomPlanes(spec, planes, seed).fill_shared();
            constexpr std::int64_t kRowsPerStream = 64;
            parallel_for({}, spec.rows, kRowsPerStream, [&](std::int64_t begin, std::int64_t end) {
              RandomPlanes random(spec, planes, (seed * kMaxDimension) + end);
              for (std::int64_t row = begin; row < end; ++row) {
                random.fill_codes(row);
                random.fill_groups(row);
              }
            });
            repeat_shared_scales(spec, planes);
          }};
}

}  // namespace nybble
