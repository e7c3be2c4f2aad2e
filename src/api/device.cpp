#include "nybble/device.hpp"

#include <algorithm>
#include <array>

#include "api/backends.hpp"
#include "build_config.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"cpu", "cuda", "xe"};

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
  return concat(kKindNames.at(static_cast<std::size_t>(kind)), ':', index);
}

const Backend& backend_for(Device device) {
  if (device == Device{}) return cpu::backend();
  std::string_view reason = "the CPU is one device, 'cpu'";
  if (device.kind == DeviceKind::cuda) {
    if constexpr (kBuiltWithCuda) return cuda::backend(device.index);
    reason = "this build has no CUDA back end; build with a CUDA toolkit and NYBBLE_CUDA=ON";
  }
  if (device.kind == DeviceKind::xe) reason = "nybble has no back end for Intel GPUs";
  fail(ErrorKind::no_device, "no device ", device.name(), ": ", reason);
}

DeviceInfo device_info(Device device) { return backend_for(device).info(); }

std::vector<Device> devices() {
  std::vector<Device> present = {Device{}};
  if constexpr (kBuiltWithCuda) {
    for (int i = 0; i < cuda::device_count(); ++i) present.push_back({DeviceKind::cuda, i});
  }
  return present;
}

Device best_device() {
  const std::vector<Device> present = devices();
  return present.size() > 1 ? present[1] : present[0];
}

BuildInfo build_info() {
  return {kVersion,
          cpu::built_paths(),
          {kCudaArchitectures.begin(), kCudaArchitectures.end()},
          kBuiltWithTunedGpuKernels,
          {},
          {},
          false};
}

// Host memory needs no kernels, so it is to be had even when the CPU's path is forced wrongly.
Buffer::Buffer(Device device, std::size_t size, const Context& context)
    : memory_(device == Device{} ? os::allocate(size)
                                 : backend_for(device).allocate_for(size, context)),
      size_(size) {}

Buffer Buffer::of_opencl(void* /*memory*/) {
  fail(ErrorKind::no_device, "nybble has no back end for Intel GPUs");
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
