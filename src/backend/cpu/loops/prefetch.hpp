#pragma once

// One core keeps memory busy only if it asks early and steadily. So the next slab is prefetched
// at an even pace over all the work on this one.

namespace nybble::cpu::NYBBLE_PATH {

/// For the next slab's codes, while this one is gone through `turns` times: once by each tile of
/// rows, and by decoding.
class Prefetcher {
 public:
  Prefetcher(const Weights& weights, const Slab& slab, unsigned turns)
      : next_(slab.codes_ahead),
        due_(next_),
        pace_(ceil_div(slab.chunks_ahead * kChunkCols * kLanes * weights.format().bits / 8,
                       turns * slab.chunks)) {}

  /// Does the share of `chunks` chunks of one turn, for these panels.
  template <int kPanels>
  void advance(const std::byte* const* codes, std::ptrdiff_t chunks = 1) {
    // Opaque, or the compiler works out the counters' last values a second time.
    for (due_ = opaque(due_ + (pace_ * chunks)); next_ < due_; next_ = opaque(next_ + kCacheLine)) {
      unroll<kPanels>([&](int p) { prefetch(codes[p], next_); });
    }
  }

  /// Catches up with a copy that advanced by `chunks`.
  void skip(std::ptrdiff_t chunks) {
    due_ += pace_ * chunks;
    next_ += (due_ - next_ + kCacheLine - 1) & -kCacheLine;
  }

 private:
  std::ptrdiff_t next_;
  std::ptrdiff_t due_;
  std::ptrdiff_t pace_;
};

/// For a range of memory, in a number of equal parts.
class RangePrefetcher {
 public:
  RangePrefetcher(std::span<const std::byte> range, unsigned parts)
      : start_(range.data()), size_(range.size()), pace_(ceil_div(size_, parts)) {}

  void advance() {
    for (due_ = std::min(due_ + pace_, size_); next_ < due_; next_ += kCacheLine)
      prefetch(start_, next_);
  }

 private:
  const std::byte* start_;
  unsigned size_;
  unsigned pace_;
  unsigned next_ = 0;
  unsigned due_ = 0;
};

}  // namespace nybble::cpu::NYBBLE_PATH
