#include "nybble/device.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "api/backends.hpp"
#include "backend/xe/xe.hpp"
#include "build_config.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"cpu", "cuda", "xe"};
constexpr std::string_view kNoXe =
    "this build has no Xe back end; build with the OpenCL headers and NYBBLE_XE=ON";

}  // namespace

Device Device::parse(std::string_view name) {
  const std::string lower = to_lower(name);
  const std::size_t colon = lower.find(':');
  const auto* kind = std::ranges::find(kKindNames, lower.substr(0, colon));
  const int index =
      colon == std::string::npos ? 0 : parse_int(lower.substr(colon + 1)).value_or(-1);
  require(kind != kKindNames.end() && index >= 0, "unknown device '", name,
          "'; expected cpu, cuda[:index] or xe[:index]");
  return {static_cast<DeviceKind>(kind - kKindNames.begin()), index};
}

std::string Device::name() const {
  if (*this == Device{}) return "cpu";
  return concat(kKindNames.at(std::to_underlying(kind)), ':', index);
}

const Backend& backend_for(Device device) {
  if (device == Device{}) return cpu::backend();
  std::string_view reason = "the CPU is one device, 'cpu'";
  if (device.kind == DeviceKind::cuda) {
    if constexpr (kBuiltWithCuda) return cuda::backend(device.index);
    reason = "this build has no CUDA back end; build with a CUDA toolkit and NYBBLE_CUDA=ON";
  }
  if (device.kind == DeviceKind::xe) {
    if constexpr (kBuiltWithXe) return xe::backend(device.index);
    reason = kNoXe;
  }
  fail(ErrorKind::no_device, "no device ", device.name(), ": ", reason);
}

DeviceInfo device_info(Device device) { return backend_for(device).info(); }

std::vector<Device> devices() {
  std::vector<Device> present = {Device{}};
  if constexpr (kBuiltWithCuda) {
    for (int i = 0; i < cuda::device_count(); ++i) present.push_back({DeviceKind::cuda, i});
  }
  if constexpr (kBuiltWithXe) {
    for (const int index : xe::usable_devices()) present.push_back({DeviceKind::xe, index});
  }
  return present;
}

Device best_device() {
  if constexpr (kBuiltWithCuda) {
    if (cuda::device_count() != 0) return {DeviceKind::cuda};
  }
  return {};
}

BuildInfo build_info() {
  BuildInfo info;
  info.version = kVersion;
  info.cpu_paths = cpu::built_paths();
  info.cuda_architectures = {kCudaArchitectures.begin(), kCudaArchitectures.end()};
  info.tuned_gpu_kernels = kBuiltWithTunedGpuKernels;
  if constexpr (kBuiltWithXe) {
    info.xe_architectures = xe::built_architectures();
    info.xe_precompiled = xe::precompiled_architectures();
    info.tuned_xe_kernels = xe::has_tuned_kernels();
  }
  return info;
}

// Host memory needs no kernels, so it is to be had even when the CPU's path is forced wrongly.
Buffer::Buffer(Device device, std::size_t size, const Context& context)
    : memory_(device == Device{} ? os::allocate(size)
                                 : backend_for(device).allocate_for(size, context)),
      size_(size) {}

Buffer Buffer::of_opencl([[maybe_unused]] void* memory) {
  if constexpr (kBuiltWithXe) {
    Buffer buffer;
    std::tie(buffer.memory_, buffer.size_) = xe::share_buffer(memory);
    return buffer;
  }
  fail(ErrorKind::no_device, kNoXe);
}

void copy(Device device, void* to, const void* from, std::size_t size, const Context& context) {
  if (size == 0) return;
  require(to != nullptr && from != nullptr, "cannot copy ", size, " bytes to or from null");
  backend_for(device).copy(to, from, size, context);
}

void synchronize(Device device, const Context& context) {
  backend_for(device).synchronize(context);
}

}  // namespace nybble
