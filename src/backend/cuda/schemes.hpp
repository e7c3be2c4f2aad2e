#pragma once

// A scheme is what a tensor-core kernel knows of a format when it is compiled. The rest, such as
// the group size and the type of a float scale, it reads at run time.

#include <array>
#include <cstdint>
#include <string_view>

#include "backend/cuda/fragment_map.hpp"
#include "nybble/format.hpp"

namespace nybble::cuda {

template <class... Kinds>
constexpr unsigned kinds(Kinds... members) {
  return ((1U << static_cast<unsigned>(members)) | ...);
}

inline constexpr unsigned kAnyKind = ~0U;
inline constexpr unsigned kFloatScales = kinds(Scale::f32, Scale::f16, Scale::bf16);
inline constexpr unsigned kNoOffset = kinds(Offset::none);
inline constexpr unsigned kWholeOffsets = kinds(Offset::none, Offset::zero_point);

/// Sets of kinds of scale and offset.
struct TermKinds {
  unsigned scales;
  unsigned offsets;

  [[nodiscard]] constexpr bool are_biased() const { return (offsets & ~kWholeOffsets) != 0; }
  constexpr bool operator==(const TermKinds&) const = default;
};

struct Scheme {
  Code code;  ///< `Code::table` stands for all tables.
  int bits;
  int scale_steps;  ///< Groups are a multiple of this many steps of 16 columns.
  unsigned scales;
  unsigned offsets;

  [[nodiscard]] constexpr bool has(Scale scale) const { return (scales & kinds(scale)) != 0; }
  [[nodiscard]] constexpr bool has(Offset offset) const { return (offsets & kinds(offset)) != 0; }
  [[nodiscard]] constexpr TermKinds term_kinds() const { return {scales, offsets}; }
  /// Those with which checkpoints have these codes. A scheme that takes any kind tries them first.
  [[nodiscard]] constexpr std::array<TermKinds, 2> usual_kinds() const {
    if (code == Code::table) return {{{kFloatScales, kNoOffset}}};
    if (code != Code::integer) return {{{kinds(Scale::e8m0), kNoOffset}}};
    const TermKinds k_quant = {kinds(bits == 2 ? Scale::block_uint4 : Scale::block_int8),
                               bits % 3 == 0 ? kNoOffset : kinds(Offset::block_min)};
    return {{{kFloatScales, kWholeOffsets}, bits < 8 ? k_quant : TermKinds{}}};
  }
  [[nodiscard]] constexpr FragmentMap map() const { return {code, bits}; }
  /// Serves every format with its codes, at some cost for each group.
  [[nodiscard]] constexpr bool is_general() const { return scale_steps == 1 && scales == kAnyKind; }

  /// True if a warp finds its records at the same place in every window, and so need not look.
  [[nodiscard]] constexpr bool has_fixed_records() const { return !has(Scale::block_int8); }
  /// True if windows that are `cols` apart will do.
  [[nodiscard]] constexpr bool fits(const Format& format, int cols) const {
    return !has_fixed_records() || format.group % cols == 0 || cols % format.group == 0;
  }

  [[nodiscard]] constexpr bool serves(const Format& format) const {
    return code == (format.has_code_table() ? Code::table : format.code) && bits == format.bits &&
           format.group % (scale_steps * kStepCols) == 0 && fits(format, kTile.cols) &&
           has(format.scale) && has(format.offset);
  }
};

constexpr Scheme general_scheme(Code code, int bits) {
  return {code, bits, 1, kAnyKind, code == Code::integer ? kAnyKind : kNoOffset};
}

struct NamedScheme {
  std::string_view name;  ///< As in CMakeLists.txt, which chooses those to compile.
  Scheme scheme;
};

/// A format takes the first that serves it.
inline constexpr std::array<NamedScheme, 21> kSchemes = {{
    {"int4_g128", {Code::integer, 4, 8, kFloatScales, kNoOffset}},
    {"int4_g128_zp", {Code::integer, 4, 8, kFloatScales, kinds(Offset::zero_point)}},
    {"int4_g32", {Code::integer, 4, 2, kFloatScales, kNoOffset}},
    {"int4_g32_offset", {Code::integer, 4, 2, kFloatScales | kinds(Scale::block_int8), kAnyKind}},
    {"int8_g32", {Code::integer, 8, 2, kFloatScales, kWholeOffsets}},
    {"table_g32", {Code::table, 4, 2, kAnyKind, kNoOffset}},
    {"e2m1_nv", {Code::e2m1, 4, 1, kinds(Scale::e4m3), kNoOffset}},
    {"e2m1_mx", {Code::e2m1, 4, 2, kinds(Scale::e8m0), kNoOffset}},
    {"e4m3_g32", {Code::e4m3, 8, 2, kFloatScales | kinds(Scale::e8m0), kNoOffset}},
    {"int2", general_scheme(Code::integer, 2)},
    {"int3", general_scheme(Code::integer, 3)},
    {"int4", general_scheme(Code::integer, 4)},
    {"int5", general_scheme(Code::integer, 5)},
    {"int6", general_scheme(Code::integer, 6)},
    {"int8", general_scheme(Code::integer, 8)},
    {"table", general_scheme(Code::table, 4)},
    {"e2m1", general_scheme(Code::e2m1, 4)},
    {"e2m3", general_scheme(Code::e2m3, 6)},
    {"e3m2", general_scheme(Code::e3m2, 6)},
    {"e4m3", general_scheme(Code::e4m3, 8)},
    {"e5m2", general_scheme(Code::e5m2, 8)},
}};

constexpr int scheme_index(std::string_view name) {
  int index = 0;
  while (kSchemes.at(index).name != name) ++index;
  return index;
}

/// The main loops: for any GPU, for any with tensor cores, and for Hopper, where one takes single
/// products and the other groups.
enum class Loop : std::uint8_t { plain, mma, tma, bulk };

/// The heights of activation tile that kernels are compiled for. The last multiplies in fp8, where
/// a lower one would leave no time to decode.
inline constexpr int kFp8Tokens = 256;
inline constexpr std::array<int, 7> kTokenTiles = {8, 16, 32, 64, 128, 192, kFp8Tokens};

/// Kernels are rationed, and groups and the general schemes get fewer.
constexpr bool has_kernel(Loop loop, const Scheme& scheme, int tokens, bool grouped) {
  if (loop != Loop::mma && grouped != (loop == Loop::bulk)) return false;
  if (loop == Loop::bulk) return tokens == 128 || (!scheme.is_general() && tokens == 8);
  if (grouped) return scheme.is_general() ? tokens == 32 : tokens == 16 || tokens == 64;
  if (loop == Loop::mma) return scheme.is_general() ? tokens == 8 || tokens == 32 : tokens <= 64;
  return scheme.is_general() ? tokens == 8 || tokens == 32 || tokens == 128 || tokens == 192 : true;
}

}  // namespace nybble::cuda
