#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "nybble/matmul.hpp"

namespace nybble::cli {

struct Shape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// Starts one product, on the given copy of its weight.
using Call = std::function<void(int copy)>;

/// Takes one sample of a figure. Empty where a device has no such figure.
using Trial = std::function<double()>;

/// How many copies of a weight exceed `rotation_bytes` together.
inline int copies_for(std::size_t weight_bytes, std::size_t rotation_bytes) {
  constexpr std::size_t kMostCopies = 4096;  // Each is a node of the GPU's graph.
  return static_cast<int>(std::min(rotation_bytes / weight_bytes + 1, kMostCopies));
}

/// How one kind of device is timed, and what its kernels are held against.
class Rig {
 public:
  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  /// Where calls must run to be timed.
  [[nodiscard]] virtual Context context() const { return {}; }

  /// Microseconds a call, taking the copies in turn.
  virtual Trial time(const Call& call, int copies) = 0;
  /// The same with a small ordinary kernel before each call, as in a model that fuses nothing.
  virtual Trial time_unfused(const Call& /*call*/, int /*copies*/) { return {}; }
  /// Microseconds that the vendor's library takes on unquantized weights.
  virtual Trial time_peer(Shape /*shape*/, std::size_t /*rotation_bytes*/) { return {}; }
  [[nodiscard]] virtual std::string peer_name() const { return {}; }

  /// Bytes that can be read from memory in a microsecond.
  virtual Trial bandwidth() = 0;
  /// Operations a microsecond, in the quickest arithmetic that such a call may use.
  virtual Trial peak(DType activations, Precision precision) = 0;
};

std::unique_ptr<Rig> make_cpu_rig();
std::unique_ptr<Rig> make_cuda_rig(Device device);
std::unique_ptr<Rig> make_xe_rig(Device device);

}  // namespace nybble::cli
