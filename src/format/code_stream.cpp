#include "format/code_stream.hpp"

#include <algorithm>
#include <bit>
#include <cassert>
#include <cstring>
#include <type_traits>

#include "support/grid.hpp"

namespace nybble {
namespace {

static_assert(std::endian::native == std::endian::little, "formats and layouts are little-endian");

/// The low `width` bits of every `period`.
constexpr std::uint64_t low_bits(int width, int period) {
  std::uint64_t mask = 0;
  for (int at = 0; at < 64; at += period) mask |= ((std::uint64_t{1} << width) - 1) << at;
  return mask;
}

/// Closes the gap between each pair of fields that are `kWidth` wide and `kPitch` apart.
template <int kWidth, int kPitch, class Fields>
constexpr Fields join(Fields fields) {
  constexpr std::uint64_t kFirst = low_bits(kWidth, 2 * kPitch);
  return (fields & kFirst) | ((fields >> (kPitch - kWidth)) & (kFirst << kWidth));
}

template <int kWidth, int kPitch>
constexpr std::uint64_t split(std::uint64_t fields) {
  constexpr std::uint64_t kFirst = low_bits(kWidth, 2 * kPitch);
  return (fields & kFirst) | ((fields & (kFirst << kWidth)) << (kPitch - kWidth));
}

template <class Body>
void with_constant_width(int bits, const Body& body) {
  switch (bits) {
    case 2: return body(std::integral_constant<int, 2>{});
    case 3: return body(std::integral_constant<int, 3>{});
    case 4: return body(std::integral_constant<int, 4>{});
    case 5: return body(std::integral_constant<int, 5>{});
    case 6: return body(std::integral_constant<int, 6>{});
    default: return body(std::integral_constant<int, 8>{});
  }
}

}  // namespace

void compress_codes(std::span<const std::uint8_t> codes, int bits, std::span<std::uint8_t> stream) {
  assert(codes.size() % 8 == 0 && stream.size() * 8 >= codes.size() * bits);
  if (bits == 4) {  // The commonest width, in lanes that every vector unit has.
    for (std::int64_t i = 0; i < std::ssize(codes) / 2; ++i) {
      const auto pair = load<std::uint16_t>(codes.data(), i);
      stream[i] = static_cast<std::uint8_t>(pair | (pair >> 4));
    }
    return;
  }
  with_constant_width(bits, [codes, stream]<int kBits>(std::integral_constant<int, kBits>) {
    const auto joined = [](auto bytes) {
      return join<4 * kBits, 32>(join<2 * kBits, 16>(join<kBits, 8>(bytes)));
    };
    const std::int64_t count = std::ssize(codes) / 8;
    std::int64_t i = 0;
    // Whole words are stored for as long as later codes overwrite their excess.
    for (; ((i + 1) * kBits) + 8 <= count * kBits; i += 2) {
      const WordPair fields = joined(load<WordPair>(codes.data(), i / 2));
      store<std::uint64_t>(&stream[i * kBits], 0, fields[0]);
      store<std::uint64_t>(&stream[(i + 1) * kBits], 0, fields[1]);
    }
    for (; i < count; ++i) {
      const std::uint64_t fields = joined(load<std::uint64_t>(codes.data(), i));
      std::memcpy(&stream[i * kBits], &fields, kBits);
    }
  });
}

void expand_codes(std::span<const std::uint8_t> stream, int bits, std::span<std::uint8_t> codes) {
  assert(codes.size() % 8 == 0 && stream.size() * 8 >= codes.size() * bits);
  with_constant_width(bits, [codes, stream]<int kBits>(std::integral_constant<int, kBits>) {
    for (std::int64_t i = 0; i < std::ssize(codes) / 8; ++i) {
      std::uint64_t fields = 0;
      std::memcpy(&fields, &stream[i * kBits], kBits);
      store(codes.data(), i, split<kBits, 8>(split<2 * kBits, 16>(split<4 * kBits, 32>(fields))));
    }
  });
}

void clear_padding(std::span<std::uint8_t> stream, std::int64_t used_bits) {
  if (used_bits % 8 != 0) stream[used_bits / 8] &= (1U << (used_bits % 8)) - 1;
  std::ranges::fill(stream.subspan((used_bits + 7) / 8), 0);
}

}  // namespace nybble
