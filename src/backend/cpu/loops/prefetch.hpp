#pragma once

// One core keeps memory busy only if it asks early and steadily. So what the next slab reads is
// prefetched at an even pace over all the work on this one.

namespace nybble::cpu::NYBBLE_PATH {

/// Prefetches a range in equal shares, cut into `kStreams` parts that are read side by side.
/// A kernel works on a copy, which stays in registers, and hands it back.
template <int kStreams, Cache kInto>
class Prefetcher {
 public:
  Prefetcher(std::span<const std::byte> range, unsigned shares)
      : next_(reinterpret_cast<std::uintptr_t>(range.data())) {
    const auto bursts = static_cast<unsigned>(ceil_div(range.size(), kBurstLines * kCacheLine));
    stream_bytes_ = bursts * kStride;
    pace_ = ceil_div(bursts * kBurst, shares);
  }

  void advance(int shares = 1) {
    // Opaque, or the compiler works out the counters' last values a second time.
    for (due_ += pace_ * shares; due_ > 0; due_ = opaque(due_ - kBurst), next_ += kStride) {
      unroll<kStreams, kBurstLines / kStreams>([&](std::size_t stream, std::size_t line) {
        prefetch<kInto>(next_ + (stream * stream_bytes_) + (line * kCacheLine));
      });
    }
  }

 private:
  static constexpr int kBurstLines = 4;
  static constexpr unsigned kStride = kBurstLines / kStreams * kCacheLine;
  static constexpr int kBurst = 1 << 16;  ///< In the units of `pace_` and `due_`.

  std::uintptr_t next_;
  std::size_t stream_bytes_;
  int pace_;
  int due_ = 0;
};

/// Each path sets `kCodeStreams`. Zen 5 reads one stream quickest, from a few KiB ahead into
/// L1. Intel's have few buffers for filling L1, so the paths that only they take read four into L2.
inline constexpr Cache kWeightCache = kCodeStreams == 1 ? Cache::l1 : Cache::l2;

using RowPrefetcher = Prefetcher<1, Cache::l2>;
using CodePrefetcher = Prefetcher<kCodeStreams, kWeightCache>;

/// For the next slab's codes, while this one is gone through `turns` times: once by each tile of
/// rows, and by decoding. A share is one chunk of one panel.
inline CodePrefetcher prefetch_in_turns(const Slab& slab, unsigned turns) {
  return {slab.codes_ahead, turns * slab.chunks * kStripPanels};
}

}  // namespace nybble::cpu::NYBBLE_PATH
