#pragma once

// From codes to the tensor cores' A operand, without a conversion instruction: a code's bits are
// moved to where a 16-bit float reads them as its value times a power of two. That power goes into
// the scale, and comes out of the sums again at the end.

#include <algorithm>
#include <cstdint>

#include "backend/cuda/kernels/records.cuh"
#include "backend/cuda/kernels/run.cuh"

namespace nybble::cuda {

/// How codes of a scheme are read as floats of a type.
template <Scheme kScheme, DType kType, bool kForFp8>
struct Reading {
  static constexpr bool kInteger = kScheme.code == Code::integer;
  static constexpr bool kTable = kScheme.code == Code::table;
  static constexpr bool kBf16 = kType == DType::bf16;

  /// The odd row's nibble is read where it lies, which saves a shift.
  static constexpr int kOddShift = kInteger && kScheme.bits <= 4 ? 4 : 0;

  static constexpr Placement placement(bool odd) {
    if (kInteger) return {odd ? kOddShift : 0};
    return {fields_of(kType).mantissa - fields_of(kScheme.code).mantissa, 15};
  }

  /// In bf16 an integer is read as a subnormal: the low 8 bits count in steps of 2^-133. f16 has
  /// too little range for that, so there the code is added to 1024, or to 64 from bit 4 up.
  static constexpr std::uint32_t base(bool odd) {
    if (!kInteger || kBf16) return 0;
    return odd && kOddShift != 0 ? 0x5400 : 0x6400;
  }

  /// log2 of (the float that is read) / (the code's value).
  static constexpr int code_exponent(bool odd) {
    if (kTable) return 0;
    if (kInteger) return kBf16 ? -133 + (odd ? kOddShift : 0) : 0;
    return fields_of(kScheme.code).bias() - fields_of(kType).bias();
  }

  /// log2 of (the operand) / (the weight, after its row's gain). For f16 it is as large as cannot
  /// overflow, which leaves small weights the most room. For bf16 it keeps operands near 1.
  /// Operands that go on to fp8 stay below 2^8.
  static constexpr int weight_exponent() {
    if (kForFp8 && kTable) return 7;
    if (kForFp8 && kInteger) return 6 - kScheme.bits;
    if (kForFp8) return std::min(5 - fields_of(kScheme.code).bias(), 14 + code_exponent(false));
    if (kTable) return kBf16 ? 0 : 14;
    if (kInteger) return kBf16 ? -7 : 13 - kScheme.bits;
    if (kBf16) return -fields_of(kScheme.code).bias();
    return kScheme.code == Code::e5m2 ? -1 : 14 + code_exponent(false);
  }
};

/// Fills the table that maps a byte of two codes to two floats. Every lane has its own copy, in
/// its own bank. The caller synchronizes.
template <DType kType>
NYBBLE_DEVICE void fill_pair_table(const Weights& b, std::byte* table, int threads) {
  const float entry = b.unit_table[lane_index() % kCodeTableSize];
  constexpr int kVectorsPerByte = kLanes / 4;
  for (int i = thread_index(); i < 256 * kVectorsPerByte; i += threads) {
    const int byte = i / kVectorsPerByte;
    const auto pair = bits_as<std::uint32_t>(round_pair<kType>(
        {__shfl_sync(kAllLanes, entry, byte % 16), __shfl_sync(kAllLanes, entry, byte / 16)}));
    reinterpret_cast<uint4*>(table)[i] = {pair, pair, pair, pair};
  }
}

/// Decodes one strip of 16 rows, tile by tile, for a warp. For f32 activations no weight may be
/// rounded, so the operands are bare codes in bf16, and `scale_group` does the rest.
template <Scheme kScheme, DType kActivations, bool kForFp8 = false>
class StripDecoder {
  static constexpr bool kBare = kActivations == DType::f32;
  static constexpr DType kType = kBare ? DType::bf16 : kActivations;
  using Read = Reading<kScheme, kType, kForFp8>;
  using Floats = Pair<kType>;

 public:
  using Codes = Run<FragmentMap{kScheme.code, kScheme.bits}>;
  /// What the operands are narrowed to. MXFP4 weights are exact in the upper byte of an f16.
  static constexpr Code kFp8 =
      kScheme.code == Code::e2m1 && kScheme.scales == kinds(Scale::e8m0) ? Code::e5m2 : Code::e4m3;
  static constexpr int kTableBytes = Read::kTable ? kPairTableBytes : 0;

  StripDecoder() = default;
  NYBBLE_DEVICE StripDecoder(const Weights& b, int strip_row, const std::byte* pair_table)
      : StripDecoder(b, strip_row, b.row_ranges + strip_row, pair_table) {}
  /// With a copy of the strip's `ranges`.
  NYBBLE_DEVICE StripDecoder(const Weights& b, int strip_row, const RowRange* ranges,
                             const std::byte* pair_table)
      : b_(&b), row_(lane_row(strip_row)), range_(ranges + lane_row(0)), pair_table_(pair_table) {}

  /// What the lane's two rows' sums must be multiplied by.
  [[nodiscard]] NYBBLE_DEVICE float2 factors() const { return range_.factor; }
  static constexpr float kSumScale = power_of_two(-Read::weight_exponent());

  /// The four lanes that share two rows also share the work on a tile's scales.
  template <TermKinds kKnown>
  NYBBLE_DEVICE void begin_tile(Window window, int tile, Known<kKnown> /*kinds*/) {
#pragma unroll
    for (int i = 0; i < kTermsPerLane; ++i) {
      const int step = kShared ? (2 * (lane_index() % 4)) + i : 0;
      owned_[i] = i == 0 || b_->odd_steps
                      ? terms_of(Record<kScheme, kKnown>(*b_, window, tile, step, row_))
                      : owned_[0];
    }
  }

  NYBBLE_DEVICE void begin_tile(Window window, int tile) {
    with_kinds([&](auto known) { begin_tile(window, tile, known); });
  }
  template <class Body>
  NYBBLE_DEVICE void with_kinds(Body body) const {
    with_term_kinds<kScheme>(*b_, body);
  }

  /// The operand for a step of the tile. Steps are taken in order.
  template <int kStep>
  NYBBLE_DEVICE Fragment fragment(const Codes& codes) {
    if constexpr (kStep % kScheme.scale_steps == 0)
      current_ = terms_at<kStep / kScheme.scale_steps>();
    Fragment result;
    unrolled<4>([&](auto reg) {
      constexpr int kReg = decltype(reg)::value;
      constexpr bool kOdd = kReg % 2 != 0;
      const auto values = bits_as<Floats>(read_pair<kStep % kRunSteps, kReg>(codes));
      result.regs[kReg] = bits_as<std::uint32_t>(apply<kOdd>(values));
    });
    return result;
  }

  static constexpr int kGroupSteps = kScheme.scale_steps;
  static constexpr bool kBiased = kScheme.term_kinds().are_biased();

  /// Adds a group's sums over bare codes to a unit's. `x_sums` are those of the activations alone.
  NYBBLE_DEVICE void scale_group(const float (&group)[4], const float (&x_sums)[4],
                                 float* unit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto of_row = [&](float2 both) { return i < 2 ? both.x : both.y; };
      unit[i] = fmaf(group[i], of_row(current_.late_scale), unit[i]);
      if constexpr (kBiased) unit[i] = fmaf(x_sums[i], of_row(current_.late_bias), unit[i]);
    }
  }

 private:
  static constexpr bool kShared = kScheme.scale_steps < kTileSteps;
  static constexpr int kTermsPerLane = kScheme.scale_steps == 1 ? 2 : 1;
  static constexpr bool kSymmetric = kScheme.offsets == kNoOffset;
  /// -Z * S is exact when Z or S is a power of two, so then one fused multiply-add does it all.
  static constexpr bool kFolded = Read::kInteger && Read::kBf16 && (kSymmetric || kBare);

  /// Each holds the even row's value in its lower half, and the odd row's in its upper.
  struct Terms {
    Floats scale;
    Floats zero;
    Floats bias;
    float2 late_scale;  ///< In place of those two, for bare codes.
    float2 late_bias;
  };

  static NYBBLE_DEVICE Floats as_codes(uint2 zeros) {
    constexpr std::uint32_t kBases = Read::base(false) | (Read::base(true) << 16);
    return bits_as<Floats>(kBases | zeros.x | (zeros.y << (16 + Read::kOddShift)));
  }

  template <TermKinds kKnown>
  NYBBLE_DEVICE Terms terms_of(const Record<kScheme, kKnown>& record) const {
    constexpr float kEven = power_of_two(Read::weight_exponent() - Read::code_exponent(false));
    constexpr float kOdd = power_of_two(Read::weight_exponent() - Read::code_exponent(true));
    const float2 scale = record.scales() * range_.gain;
    // A group of zeros has no say in the gain, and its scale must not turn them into NaN.
    Terms terms{round_pair_finite<kType>((kBare ? float2{1, 1} : scale) * float2{kEven, kOdd})};
    terms.late_scale = scale;
    if constexpr (kKnown.are_biased()) {
      // Rounding S * q and a large B apart would lose their small sum. So subtract the code nearest
      // to a weight of zero, which is exact, and keep only the remainder in B.
      const auto [zero, stored_bias] = record.zeros_and_biases();
      const float2 bias = stored_bias * range_.gain;
      const auto nearest = [](float code) {
        constexpr float kRounder = 0x1p23F;
        return fminf(fmaxf(code, 0), (1 << kScheme.bits) - 1) + kRounder;
      };
      const float2 pivot = {nearest(zero.x - __fdividef(bias.x, scale.x)),
                            nearest(zero.y - __fdividef(bias.y, scale.y))};
      terms.zero = as_codes({__float_as_uint(pivot.x) & 0xFF, __float_as_uint(pivot.y) & 0xFF});
      terms.late_bias = float2{fmaf(scale.x, pivot.x - 0x1p23F - zero.x, bias.x),
                               fmaf(scale.y, pivot.y - 0x1p23F - zero.y, bias.y)} *
                        (1 / kSumScale);
      terms.bias = round_pair<kType>(terms.late_bias);
    } else if constexpr (Read::kInteger) {
      terms.zero = as_codes(record.whole_zeros());
    }
    return terms;
  }

  template <int kGroup>
  NYBBLE_DEVICE Terms terms_at() const {
    Terms terms = owned_[kGroup % kTermsPerLane];
    if constexpr (kShared) {
      const auto share = [](auto&... values) {
        const auto shuffle = [](auto value) {
          return bits_as<decltype(value)>(
              __shfl_sync(kAllLanes, bits_as<std::uint32_t>(value), kGroup / kTermsPerLane, 4));
        };
        ((values = shuffle(values)), ...);
      };
      if constexpr (!kSymmetric) share(terms.zero);
      if constexpr (kBare) {
        share(terms.late_scale.x, terms.late_scale.y);
        if constexpr (kBiased) share(terms.late_bias.x, terms.late_bias.y);
      } else {
        share(terms.scale);
        if constexpr (kBiased) share(terms.bias);
      }
    }
    if constexpr (kFolded) terms.bias = __hmul2(__hneg2(terms.zero), terms.scale);
    return terms;
  }

  template <int kStep, int kReg>
  NYBBLE_DEVICE std::uint32_t read_pair(const Codes& codes) const {
    if constexpr (Read::kTable) {
      constexpr int kEntryBytes = kLanes * 4;
      const std::uint32_t byte = __byte_perm(codes.word(kStep), 0, 0x4440 + kReg);
      return read<std::uint32_t>(pair_table_ + (lane_index() * 4) + (byte * kEntryBytes));
    } else {
      constexpr bool kOdd = kReg % 2 != 0;
      constexpr std::uint32_t kBases = Read::base(kOdd) * 0x10001;
      return codes.template gather<(8 * kStep) + (2 * kReg), Read::placement(kOdd), true>(kBases);
    }
  }

  template <bool kOdd>
  NYBBLE_DEVICE Floats apply(Floats values) const {
    const auto of_row = [](Floats both) {
      return kOdd ? Floats{both.y, both.y} : Floats{both.x, both.x};
    };
    if constexpr (Read::kInteger && !kFolded) values = __hsub2(values, of_row(current_.zero));
    if constexpr (kFolded || kBiased) {
      return __hfma2(values, of_row(current_.scale), of_row(current_.bias));
    } else {
      return __hmul2(values, of_row(current_.scale));
    }
  }

  const Weights* b_;
  int row_;
  PairRange range_;
  const std::byte* pair_table_;
  Terms owned_[kTermsPerLane] = {};
  Terms current_ = {};
};

}  // namespace nybble::cuda
