#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/context.hpp"
#include "nybble/export.h"

namespace nybble {

enum class DeviceKind : std::uint8_t { cpu, cuda, xe };

struct NYBBLE_API Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  /// Reads "cpu", "cuda", "cuda:1" and so on. The device need not be present.
  static Device parse(std::string_view name);
  [[nodiscard]] std::string name() const;
  bool operator==(const Device&) const = default;
};

struct DeviceInfo {
  Device device;
  std::string model;  ///< As the vendor names it.
  std::string path;   ///< The kernels in use, forced or not: "avx512", "sm_90", "xe_hpg".
  int cores = 0;      ///< CPU threads, CUDA multiprocessors or Xe vector engines.
};

/// Throws `ErrorKind::no_device`, with the reason, if the device is absent.
NYBBLE_API DeviceInfo device_info(Device device);
/// The devices that are present, the CPU first.
NYBBLE_API std::vector<Device> devices();
/// The first CUDA GPU, or else the CPU. An Xe device is used only where it is named.
NYBBLE_API Device best_device();

struct BuildInfo {
  std::string version;
  std::vector<std::string> cpu_paths;
  std::vector<std::string> cuda_architectures;  ///< Empty in a build without CUDA.
  bool tuned_gpu_kernels = false;               ///< On CUDA.
  std::vector<std::string> xe_architectures;    ///< Empty in a build without Xe.
  std::vector<std::string> xe_precompiled;  ///< Those whose kernels the driver need not compile.
  bool tuned_xe_kernels = false;
};
NYBBLE_API BuildInfo build_info();

/// Memory on a device, aligned to `kAlignment`. Copies share it, and the last one frees it.
class NYBBLE_API Buffer {
 public:
  static constexpr std::size_t kAlignment = 256;

  Buffer() = default;
  /// On Xe the memory belongs to the OpenCL context of the context's queue.
  Buffer(Device device, std::size_t size, const Context& context = {});
  /// Shares a `cl_mem`. `data()` is then an address that stands for it in calls on an Xe device. It
  /// may be offset, but the host cannot follow it and a `GroupMember` cannot hold it.
  static Buffer of_opencl(void* memory);

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
};

/// Copies to, from or within `device`, in the stream's order. Host memory at either end may be
/// reused or read as soon as this returns.
NYBBLE_API void copy(Device device, void* to, const void* from, std::size_t size,
                     const Context& context = {});

/// Waits for the work on the context's stream.
NYBBLE_API void synchronize(Device device, const Context& context = {});

}  // namespace nybble
