// The most that this CPU can read and multiply, on as many threads as nybble uses.

#pragma once

#include <cstdint>
#include <string_view>

#include "nybble/device.hpp"

namespace nybble::cli {

/// CPUs differ in what suits them.
struct ReadPattern {
  int streams = 1;  ///< How many places a thread reads at once.
  int lead = 0;     ///< Bytes that are prefetched ahead, over all streams.
  bool into_l1 = false;
};

/// Streams through more memory than the caches hold.
class BandwidthProbe {
 public:
  BandwidthProbe();

  /// Bytes a microsecond, over one pass.
  [[nodiscard]] double measure() const;

 private:
  [[nodiscard]] double time(ReadPattern pattern, std::int64_t first, std::int64_t pieces) const;

  Buffer memory_;
  ReadPattern pattern_;
};

enum class Arithmetic : std::uint8_t { f32, bf16, int8 };

/// Operations a microsecond with the instructions of a CPU path such as "avx2", two for each
/// multiply-add, in the quickest arithmetic from f32 down to `narrowest`.
double measure_peak(std::string_view path, Arithmetic narrowest);

}  // namespace nybble::cli
