#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nybble/device.hpp"
#include "nybble/matmul.hpp"
#include "nybble/packed_matrix.hpp"

namespace nybble {

/// One device. The API has checked every argument, and calls from any thread.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;

  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t size) const = 0;
  virtual void copy(void* to, const void* from, std::size_t size, const Context& context) const = 0;
  virtual void synchronize(const Context& context) const = 0;

  [[nodiscard]] virtual std::size_t packed_size(const MatrixSpec& spec) const = 0;
  virtual void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
                    const Context& context) const = 0;
  [[nodiscard]] virtual QuantizedMatrix unpack(const PackedMatrix& matrix,
                                               const Context& context) const = 0;

  [[nodiscard]] virtual std::string kernel_name(const Problem& problem,
                                                const Options& options) const = 0;
  /// Depends on no pointer or stride, and never falls as M grows.
  [[nodiscard]] virtual std::size_t workspace_size(const Problem& problem,
                                                   const Options& options) const = 0;
  /// M is at least 1. The workspace is empty, or large enough and aligned as a `Buffer` is.
  virtual void matmul(const Problem& problem, const Options& options) const = 0;
};

namespace cpu {
/// Throws `ErrorKind::no_device` if `NYBBLE_CPU_ISA` names a path that cannot run here.
const Backend& backend();
/// The paths that this build holds.
std::vector<std::string> built_paths();
}  // namespace cpu

namespace cuda {
int device_count();
/// Throws `ErrorKind::no_device`, with the reason, if there is no such GPU.
const Backend& backend(int index);
}  // namespace cuda

}  // namespace nybble
