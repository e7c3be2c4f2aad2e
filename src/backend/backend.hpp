#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "nybble/device.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"
#include "nybble/matmul.hpp"
#include "nybble/packed_matrix.hpp"
#include "nybble/tuning.hpp"

namespace nybble {

struct FieldMatrix;

/// A device that packs tensors in its own memory.
class TensorPacker {
 public:
  /// False for host memory. Throws for another device's.
  [[nodiscard]] virtual bool holds(const void* memory) const = 0;
  /// Each of the matrix's fields may be in the device's memory or the host's.
  virtual void pack(const FieldMatrix& matrix, std::span<std::byte> memory,
                    const Context& context) const = 0;

 protected:
  ~TensorPacker() = default;
};

/// A device whose choice of kernel can be tuned.
class Tuner {
 public:
  [[nodiscard]] virtual std::filesystem::path cache() const = 0;
  [[nodiscard]] virtual std::vector<TuningResult> tune(const TuningRequest& request) const = 0;

 protected:
  ~Tuner() = default;
};

/// One device. The API has checked every argument, and calls from any thread.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;

  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t size) const = 0;
  /// The same, for devices on which memory serves only some streams.
  [[nodiscard]] virtual std::shared_ptr<void> allocate_for(std::size_t size,
                                                           const Context& /*context*/) const {
    return allocate(size);
  }
  /// Memory for the length of a call, which may be let go while the stream still works on it.
  [[nodiscard]] virtual std::shared_ptr<void> borrow(std::size_t size,
                                                     const Context& context) const = 0;
  virtual void copy(void* to, const void* from, std::size_t size, const Context& context) const = 0;
  virtual void synchronize(const Context& context) const = 0;

  [[nodiscard]] virtual std::size_t packed_size(const MatrixSpec& spec) const = 0;
  virtual void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
                    const Context& context) const = 0;
  [[nodiscard]] virtual QuantizedMatrix unpack(const PackedMatrix& matrix,
                                               const Context& context) const = 0;

  // Null where the device is not one.
  [[nodiscard]] virtual const TensorPacker* tensor_packer() const { return nullptr; }
  [[nodiscard]] virtual const Tuner* tuner() const { return nullptr; }

  // Products. `workspace_size` depends on no pointer or stride, and never falls as M grows. The
  // workspace that `matmul` gets is empty, or large enough and aligned as a `Buffer` is. A call
  // has work to do, though some problems of a group may have no rows.

  /// The main loops that the problems with rows take. Names may repeat.
  [[nodiscard]] virtual std::vector<std::string> kernel_names(std::span<const Problem> problems,
                                                              const Options& options) const = 0;
  [[nodiscard]] virtual std::size_t workspace_size(std::span<const Problem> problems,
                                                   const Options& options) const = 0;
  virtual void matmul(std::span<const Problem> problems, const Options& options) const = 0;

  [[nodiscard]] virtual std::string kernel_name(const DeviceGroup& group,
                                                const Options& options) const = 0;
  [[nodiscard]] virtual std::size_t workspace_size(const DeviceGroup& group,
                                                   const Options& options) const = 0;
  virtual void matmul(const DeviceGroup& group, const Options& options) const = 0;

  [[nodiscard]] virtual std::string kernel_name(const ExpertProblem& problem,
                                                const Options& options) const = 0;
  [[nodiscard]] virtual std::size_t workspace_size(const ExpertProblem& problem,
                                                   const Options& options) const = 0;
  virtual void matmul(const ExpertProblem& problem, const Options& options) const = 0;

  // The steps around them. Only `sort_by_expert` and `find_global_scale` may get no tokens or rows.

  virtual void sort_by_expert(const Routing& routing, const ExpertOrder& order,
                              const Context& context) const = 0;
  virtual void combine_experts(MatrixView outputs, const ExpertOrder& order, MatrixView weights,
                               MutableMatrixView y, const Context& context) const = 0;
  virtual void quantize_into(MatrixView from, const MutableScaledView& to, ScaleRule rule,
                             const Context& context) const = 0;
  /// `format/block_quantizer.hpp` turns the largest finite magnitude into the result.
  virtual void find_global_scale(MatrixView matrix, const Format& format, float* to,
                                 const Context& context) const = 0;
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
