#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/choice.hpp"

namespace nybble::cpu {

/// If there are slots, row i of a product is row `slots[i] / top_k` of A.
struct Gather {
  const std::int32_t* slots = nullptr;
  std::int64_t top_k = 1;
};

/// The product of some rows of A with all of a packed B: the outer loops, for every instruction set
/// and arithmetic. Any number of workers share each of its three phases, which must not overlap.
class Pass {
 public:
  struct Range {
    std::int64_t begin;
    std::int64_t end;

    [[nodiscard]] int size() const { return static_cast<int>(end - begin); }
  };

  /// How many workers each phase can keep busy. Those of small passes add up.
  struct Workers {
    double prepare = 0;
    double multiply = 0;
    double quantize = 0;
  };

  // The memory that a pass needs: for each row of whole tiles, and as each worker's own.
  static std::int64_t row_bytes(const Loop& loop, const Problem& problem, const MatrixSpec& b);
  static std::int64_t worker_bytes(const Loop& loop, int lanes, const Problem& problem,
                                   const MatrixSpec& b, std::int64_t rows);

  Pass(const FloatKernels& floats, const Loop& loop, const Problem& problem, Gather gather,
       Range rows, std::byte* memory, int threads);

  [[nodiscard]] Workers workers() const;
  void prepare(float* own);
  void multiply(float* own);
  /// Rounds the f32 result into a block-scaled D.
  void quantize();

 private:
  struct Block {
    Range rows;
    Range strips;
  };
  /// What the slabs of every strip have in common. See `Slab`.
  struct Columns {
    Range codes;  ///< Bytes of the strip's.
    Range records;
    std::int64_t group;
    std::int64_t group_cols;
    unsigned chunks;
    unsigned steps;
  };

  [[nodiscard]] std::byte* prepared_at(std::int64_t slab, std::int64_t row) const;
  [[nodiscard]] Columns columns_of(std::int64_t slab) const;
  [[nodiscard]] Slab slab_at(std::int64_t strip, const Columns& cols, std::int64_t next_strip,
                             const Columns& next) const;
  Range claim_share();
  Block claim(Range& share);
  Block claim_early(Range& share);
  Block compute(Block block, Range& claimed, float* sums);

  const FloatKernels& floats_;
  const Loop& loop_;
  Problem problem_;  ///< Its C and D are this pass's rows alone.
  Gather gather_;
  Weights weights_;
  std::byte* memory_;  ///< The prepared rows, slab by slab; then any f32 result.
  std::int64_t first_row_;
  std::int64_t rows_;
  std::int64_t slabs_;
  std::int64_t slab_pitch_;
  int strip_cols_;
  std::int64_t strips_;
  Blocking blocking_;
  std::int64_t units_;  ///< Strips times blocks of rows.
  Columns first_cols_;
  alignas(kCacheLine) std::atomic<std::int64_t> claimed_ = 0;
  std::atomic<std::int64_t> next_to_prepare_ = 0;
  std::atomic<std::int64_t> next_to_quantize_ = 0;
};

}  // namespace nybble::cpu
