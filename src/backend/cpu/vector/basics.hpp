#pragma once

// Vectors of `NYBBLE_LANES` 32-bit lanes. Arithmetic, shifts and selection are the compiler's
// operators; a layer adds what those cannot say, and generic.hpp defines each addition.

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr int kLanes = NYBBLE_LANES;
inline constexpr int kVectorBytes = 4 * kLanes;
inline constexpr int kStripRows = kStripPanels * kLanes;

using F32 [[gnu::vector_size(kVectorBytes)]] = float;
using I32 [[gnu::vector_size(kVectorBytes)]] = std::int32_t;
using U32 [[gnu::vector_size(kVectorBytes)]] = std::uint32_t;
using I16 [[gnu::vector_size(kVectorBytes)]] = std::int16_t;
using U16 [[gnu::vector_size(kVectorBytes)]] = std::uint16_t;
/// 16 bits for each lane.
using Halves [[gnu::vector_size(kVectorBytes / 2)]] = std::uint16_t;

/// The same bits as another type.
template <class To, class From>
[[gnu::always_inline]] inline To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector>
[[gnu::always_inline]] inline Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

/// The same integer or pointer, of which the compiler then knows nothing.
template <class Scalar>
[[gnu::always_inline]] inline Scalar opaque(Scalar value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// As `__builtin_prefetch` numbers them.
enum class Cache : std::uint8_t { l2 = 2, l1 = 3 };

/// The address is an integer, since it may lie outside any buffer.
template <Cache kInto>
void prefetch(std::uintptr_t address) {
  // NOLINTNEXTLINE(*-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kInto));
  asm volatile("");  // GCC deletes calls of a function that only prefetches.
}

inline F32 splat(float value) { return value - F32{}; }
inline I32 splat(std::int32_t value) { return value + I32{}; }

inline F32 to_float(I32 integers) { return __builtin_convertvector(integers, F32); }
inline F32 to_float(U32 small_integers) { return to_float(as<I32>(small_integers)); }

inline U32 lane_numbers() {
  static constexpr std::uint32_t kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
  return read<U32>(kNumbers);
}

template <class Body, int... kIndex>
[[gnu::always_inline]] inline void unroll(const Body& body, std::integer_sequence<int, kIndex...>
                                          /*indices*/) {
  (body(kIndex), ...);
}

/// A loop whose index is a constant in each copy of the body, so that arrays become registers.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unroll(const Body& body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}

template <int kOuter, int kInner, class Body>
[[gnu::always_inline]] inline void unroll(const Body& body) {
  unroll<kOuter * kInner>([&](int i) { body(i / kInner, i % kInner); });
}

/// The vector whose lane i is `element(i)`.
template <class Vector, class Element>
[[gnu::always_inline]] inline Vector each_lane(const Element& element) {
  using Scalar = std::remove_cvref_t<decltype(Vector{}[0])>;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vector{static_cast<Scalar>(element(kLane))...};
  }(std::make_integer_sequence<int, kLanes>{});
}

/// The low (0) or high (1) byte of each pair, as a signed number, times 128. x86's layers overload
/// this with one instruction.
template <class Pairs>
Pairs signed_byte_times_128(Pairs pairs, int byte) {
  return as<Pairs>(as<I16>(byte == 0 ? pairs << 8 : pairs & 0xFF00) >> 1);
}

/// Lane i is element `index[i]` of the floats. A layer with a quick instruction overloads this;
/// AVX2's is slow on many processors, and QEMU 7 computes it wrongly.
template <class Index>
F32 gather(const std::byte* floats, Index index) {
  return each_lane<F32>([&](int i) { return load<float>(floats, index[i]); });
}

}  // namespace nybble::cpu::NYBBLE_PATH
