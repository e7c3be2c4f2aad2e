#pragma once

// What the host hands to kernels. "Tokens" are the rows of A and D, and "rows" those of B.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/schemes.hpp"
#include "backend/cuda/weight_image.hpp"
#include "layout/packed_layout.hpp"
#include "nybble/matmul.hpp"

namespace nybble::cuda {

/// Divides numbers up to 2^27 with one multiplication.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  constexpr explicit Divisor(std::uint32_t divisor)
      : shift_(27 + std::bit_width(divisor - 1)),
        multiplier_(static_cast<std::uint32_t>(ceil_div(std::uint64_t{1} << shift_, divisor))) {}

  [[nodiscard]] constexpr int divide(int value) const {
    return static_cast<int>((std::uint64_t{static_cast<std::uint32_t>(value)} * multiplier_) >>
                            shift_);
  }

 private:
  int shift_;
  std::uint32_t multiplier_;
};

/// How to read two neighbouring floats of any type without a branch: take a word for each, and
/// move the float's bytes to its top.
struct FloatPair {
  int size_shift;
  int odd_word;
  std::uint32_t even_bytes;
  std::uint32_t odd_bytes;
  int is_f16;

  static constexpr FloatPair of(Scale type) {
    if (type == Scale::f32) return {3, 4, 0x3210, 0x3210, 0};
    return {2, 0, 0x1044, 0x3244, type == Scale::f16 ? 1 : 0};
  }
};

struct Weights {
  const std::byte* codes;
  const std::byte* records;
  const RowRange* row_ranges;
  const float* unit_table;
  const float* nested_table;
  const float* nested_offset;
  const float* nested_scales;
  std::int64_t panel_record_bytes;
  int panels;
  int tiles;
  int groups;  ///< In a row, without padding: what nested scales count.
  Divisor group_steps;
  RecordShape record;
  FloatPair floats;
  Scale scale;
  Offset offset;
  bool odd_steps;  ///< A group is an odd number of steps.

  [[nodiscard]] constexpr int group_at(int step) const { return group_steps.divide(step); }
  /// Where, in a panel's records, the window starts that holds all that a tile and those after it
  /// need.
  [[nodiscard]] constexpr std::int64_t window_at(int tile) const {
    return record.header_at(std::int64_t{group_at(tile * kTileSteps)});
  }
};

/// In the kernel's type and in the order of B's stored columns, each row aligned to 16 bytes.
struct Activations {
  const std::byte* data;
  std::int64_t pitch;  ///< In bytes.
  std::int64_t row_bytes;
  int tokens;
  const float* scales;  ///< In fp8: one for each token of whole tiles.
};

struct Output {
  MutableMatrixView d;
  Epilogue epilogue;
  const std::int32_t* device_rows;
  int rows;          ///< N
  bool whole_pairs;  ///< `Writer::write_pairs` can write it.
};

struct Range {
  int begin;
  int size;
};

/// [0, total) cut into nearly equal pieces, the longer ones first.
class Partition {
 public:
  constexpr Partition() : Partition(0, 1) {}
  constexpr Partition(int total, int pieces)
      : pieces_(pieces), shortest_(total / pieces), longer_(total % pieces) {}

  [[nodiscard]] constexpr int pieces() const { return pieces_; }
  [[nodiscard]] constexpr int shortest() const { return shortest_; }
  /// How many pieces are longer than the shortest.
  [[nodiscard]] constexpr int longer() const { return longer_; }
  [[nodiscard]] constexpr int longest() const { return shortest_ + (longer_ != 0 ? 1 : 0); }
  constexpr Range operator[](int index) const {
    return {(index * shortest_) + (index < longer_ ? index : longer_),
            shortest_ + (index < longer_ ? 1 : 0)};
  }

 private:
  int pieces_;
  int shortest_;
  int longer_;
};

/// Where a block of the tma loop holds an A that it has normalized itself.
struct Normalized {
  int at = 0;  ///< From the start of the ring. The warps' sums of squares take a line before.
  int stage_bytes = 0;  ///< 0 if the ring carries A.
  Divisor stage_of{};   ///< Of a piece of 16 bytes.
};

/// How the work is cut up. A block of threads is `row_teams` x `k_teams` teams. A team is a warp
/// where it uses mma.sync, and a warpgroup where it uses wgmma; `KernelShape` gives its rows.
struct Tiling {
  int tokens = 0;    ///< The kernel's. A tile of D has `stage_tokens`, which may be fewer.
  bool f32 = false;  ///< As in `KernelShape`.
  int row_teams = 1;
  int k_teams = 1;
  int splits = 1;       ///< Blocks that share one tile's K.
  int sharers = 1;      ///< Blocks with the same tokens that take turns to fetch them for all.
  int stages = 0;       ///< In a ring. The mma loop has one ring for each k team.
  Divisor k_team_of{};  ///< Of a warp.
  int token_tiles = 0;
  Partition row_tiles{};  ///< Of the rows, in units of a team's.
  Partition depths{};     ///< Of K, in units of a stage's, among the rings that share a tile of D.
  bool direct = false;    ///< Sums go from registers straight to D, and blocks take many tiles.

  // Memory is kept busy between kernels by letting the next start `release_lead` stages before
  // this one's last load, and ask L2 for its own first `prefetch_stages`.
  int release_lead = 0;
  int prefetch_stages = 0;

  // A stage is the activations, then each panel's codes, then each panel's window of records.
  int stage_tokens = 0;
  int codes_at = 0;
  int windows_at = 0;
  int window_bytes = 0;
  int stage_bytes = 0;
  // The tma loop's, from the start of the ring.
  int sums_at = 0;
  int barriers_at = 0;
  Normalized normalized{};

  [[nodiscard]] constexpr bool normalizes() const { return normalized.stage_bytes != 0; }
  [[nodiscard]] constexpr int cluster_size() const { return splits * sharers; }
};

/// The part of D that a block computes at a time. An item is one of them in one member.
struct ItemShape {
  int tokens;
  int rows;

  [[nodiscard]] constexpr std::int64_t count(std::int64_t m, std::int64_t n) const {
    return ceil_div(m, tokens) * ceil_div(n, rows);
  }
};

struct Arguments {
  Weights b;
  Activations a;
  Output out;
  Tiling tiling;
  RmsNorm norm;    ///< Where the tiling `normalizes`.
  void* partials;  ///< Where the mma loop splits K.
};

/// A `CUtensorMap`.
struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

struct TensorMaps {
  TensorMap activations;  ///< All lines of a stage at once.
  TensorMap line;         ///< One line, which can end anywhere in a row.
  TensorMap short_line;   ///< The same for a last tile that is short of tokens.
  TensorMap codes;
  TensorMap records;
};

/// For the kernel that makes `Activations` of an A that is not fit to be used as it is.
struct Staging {
  MatrixView from;
  const std::int32_t* permutation;  ///< May be null.
  int stored_cols;
  MutableMatrixView to;
  int parts;  ///< Each tile of A becomes so many, which add up to it.
};

/// For the kernel that rounds 16-bit activations, in rows of whole steps, to fp8.
struct Quantizing {
  Activations from;
  DType type;
  std::byte* to;
  int padded_cols;
  float* scales;
};

// Shapes that the host must know to launch the kernels.
inline constexpr int kPlainTokens = 4;
inline constexpr int kPlainWarps = 8;
inline constexpr int kElementwiseThreads = 256;
inline constexpr int kMaxMmaStages = 6;
inline constexpr int kMaxTmaStages = 8;
inline constexpr int kF32Parts = 3;     ///< So many bf16 add up to any f32.
inline constexpr int kLineBytes = 128;  ///< Of activations in the tma loop: what one swizzle spans.

/// Where a piece of 16 bytes lies among such lines: those of each are permuted by its number.
constexpr int swizzled_at(int line, int piece) {
  return (line * kLineBytes) + ((piece ^ (line & 7)) * 16);
}
inline constexpr int kHeightStep = 16;
inline constexpr int kPairTableBytes = 256 * kLanes * 4;
inline constexpr int kUnitBytes = kStripRows * 8 * 4;  ///< The sums of a strip for eight tokens.
inline constexpr int kTmaBarrierBytes = ((2 * kMaxTmaStages) + 1) * 8;

/// What follows from a kernel's loop and the height of its tile.
struct KernelShape {
  Loop loop;
  int tokens;
  bool grouped = false;  ///< Then addresses are no constants, and take registers.
  bool f32 = false;      ///< A is f32, as `kF32Parts` tiles of bf16 for each of B's.

  [[nodiscard]] constexpr bool has_producers() const {
    return loop == Loop::tma || loop == Loop::bulk;
  }
  /// A wgmma takes as long to issue for 8 tokens as for 32, and more than twice an mma.sync.
  [[nodiscard]] constexpr bool uses_wgmma() const { return has_producers() && tokens >= 32; }
  [[nodiscard]] constexpr bool uses_fp8() const { return tokens == kFp8Tokens; }
  /// The lines of `kLineBytes` that a token has in a tile.
  [[nodiscard]] constexpr int token_lines() const { return uses_fp8() ? 1 : 2 * parts(); }
  [[nodiscard]] constexpr int parts() const { return f32 ? kF32Parts : 1; }
  /// From a token to the next in a stage of the mma loop, padded against bank conflicts.
  [[nodiscard]] constexpr int token_pitch() const { return (token_lines() * kLineBytes) + 16; }
  [[nodiscard]] constexpr bool can_normalize() const {
    return loop == Loop::tma && tokens == 8 && !f32;
  }
  [[nodiscard]] constexpr int team_warps() const { return uses_wgmma() ? 4 : 1; }
  [[nodiscard]] constexpr int team_panels() const {
    return uses_wgmma() || (tokens == 64 && !grouped) ? 2 : 1;
  }
  [[nodiscard]] constexpr int team_strips() const { return team_panels() * kTileStrips; }
  [[nodiscard]] constexpr int warp_strips() const { return team_strips() / team_warps(); }
  /// Whether a stage has room only for the tokens that there are.
  [[nodiscard]] constexpr bool trims_stages() const { return tokens <= 16; }
  /// The least height that holds so many tokens. High tiles have a wgmma for each multiple of 16.
  [[nodiscard]] constexpr int height_for(int wanted) const {
    if (lowest_height() == tokens) return tokens;
    return std::max(round_up(wanted, kHeightStep), lowest_height());
  }
  [[nodiscard]] constexpr int lowest_height() const {
    if (loop == Loop::bulk && tokens == 128) return 32;
    return loop == Loop::tma && tokens >= 128 && !uses_fp8() ? tokens - 64 : tokens;
  }
  /// Units of sums that a warp finishes together, so that their latencies overlap.
  [[nodiscard]] constexpr int units_at_once() const {
    if (tokens >= 64) return 4;
    return tokens >= 16 ? 2 : 1;
  }
  /// The highest tiles need the registers that a whole warpgroup of producers gives up.
  [[nodiscard]] constexpr int producer_warps() const {
    if (!has_producers()) return 0;
    if (tokens >= 128) return 4;
    return loop == Loop::bulk ? 2 : 1;
  }
  /// What each consumer then has.
  [[nodiscard]] constexpr int consumer_registers() const {
    if (uses_fp8()) return 232;
    return tokens == 192 ? 160 : 112;
  }
  /// The warps that a multiprocessor's registers must suffice for. Low tiles leave room for the
  /// next kernel's blocks.
  [[nodiscard]] constexpr int resident_warps(const Scheme& scheme) const {
    if (f32) return 20;
    if (loop == Loop::mma && grouped && tokens == 32) return 12;
    if (loop == Loop::mma) return tokens <= 16 ? 20 : 512 / tokens;
    if (uses_fp8()) return 12;
    if (tokens == 192) return 16;
    const bool one_scale = scheme.scale_steps == kTileSteps;
    if (tokens == 8 && one_scale) return 32;
    if (tokens == 8) return loop == Loop::bulk ? 28 : 24;
    return tokens <= 32 && one_scale ? 24 : 20;
  }
};

}  // namespace nybble::cuda
