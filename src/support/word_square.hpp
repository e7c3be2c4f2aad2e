#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace nybble {

/// A square of words whose lines are 128-bit vectors, which every processor has.
template <class Word>
struct WordSquare {
  static constexpr int kLineBytes = 16;
  static constexpr int kSide = kLineBytes / sizeof(Word);
  using Line [[gnu::vector_size(kLineBytes)]] = Word;

  Line lines[kSide];

  /// The transpose of the square whose lines are `stride` bytes apart.
  [[gnu::always_inline]] static WordSquare transposed(const void* from, std::ptrdiff_t stride) {
    WordSquare square;
    for (int i = 0; i < kSide; ++i) {
      std::memcpy(&square.lines[i], static_cast<const std::byte*>(from) + (i * stride), kLineBytes);
    }
    for (int side = 1; side < kSide; side *= 2) square = square.riffled();
    return square;
  }

 private:
  /// Interleaves the words of the upper and lower lines. This rotates the bits of a word's index.
  [[nodiscard, gnu::always_inline]] WordSquare riffled() const {
    constexpr auto kWords = std::make_integer_sequence<int, kSide>{};
    WordSquare result;
    for (int i = 0; i < kSide / 2; ++i) {
      result.lines[2 * i] = zip<0>(lines[i], lines[i + (kSide / 2)], kWords);
      result.lines[(2 * i) + 1] = zip<kSide / 2>(lines[i], lines[i + (kSide / 2)], kWords);
    }
    return result;
  }

  template <int kFirst, int... kIndex>
  static Line zip(Line even, Line odd, std::integer_sequence<int, kIndex...> /*indices*/) {
    return Line{(kIndex % 2 == 0 ? even : odd)[kFirst + (kIndex / 2)]...};
  }
};

}  // namespace nybble
