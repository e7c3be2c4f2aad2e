#pragma once

#include <cstdint>

#include "backend/cuda/kernels/hopper.cuh"

namespace nybble::cuda {

/// A place in a ring of stages, and the parity of the lap.
class Cursor {
 public:
  NYBBLE_DEVICE explicit Cursor(std::uint32_t barriers, int stage = 0)
      : barriers_(barriers), stage_(stage) {}

  [[nodiscard]] NYBBLE_DEVICE int stage() const { return stage_; }
  [[nodiscard]] NYBBLE_DEVICE Barrier filled() const { return {barriers_ + (16 * stage_)}; }
  [[nodiscard]] NYBBLE_DEVICE Barrier drained() const { return {barriers_ + (16 * stage_) + 8}; }
  /// The barrier after the ring's own, on which other blocks' sums arrive.
  [[nodiscard]] NYBBLE_DEVICE Barrier summed() const { return {barriers_ + (16 * kMaxTmaStages)}; }
  NYBBLE_DEVICE void await_filled() const { filled().await(lap_); }
  /// Passes at once in the first lap.
  NYBBLE_DEVICE void await_drained() const { drained().await(lap_ ^ 1); }

  NYBBLE_DEVICE void advance(int stages) {
    if (++stage_ == stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  std::uint32_t barriers_;
  int stage_;
  int lap_ = 0;
};

}  // namespace nybble::cuda
