#include "backend/xe/architecture.hpp"

#include <algorithm>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace nybble::xe {
namespace {

constexpr std::array kNeededExtensions = {"cl_intel_required_subgroup_size", "cl_intel_subgroups",
                                          "cl_intel_subgroups_short",
                                          "cl_intel_unified_shared_memory", "cl_khr_fp16"};

/// Families do not tell: Arrow Lake-H has DG2's `dpas`, and one Ponte Vecchio has none. The
/// instruction works only at a device's least sub-group size.
Architecture native_architecture(const Capabilities& gpu) {
  constexpr std::uint32_t kXe2Generation = 20;
  if (!gpu.has("cl_intel_subgroup_matrix_multiply_accumulate")) return Architecture::xe_lpg;
  if (gpu.least_sub_group == 8) return Architecture::xe_hpg;
  if (gpu.least_sub_group != 16) return Architecture::xe_lpg;
  return gpu.ip_version >> 22 >= kXe2Generation ? Architecture::xe2 : Architecture::xe_hpc;
}

}  // namespace

bool Capabilities::has(std::string_view extension) const {
  return concat(' ', extensions, ' ').contains(concat(' ', extension, ' '));
}

std::optional<Architecture> parse_forced(const char* setting) {
  if (setting == nullptr || *setting == '\0') return std::nullopt;
  const auto* name = std::ranges::find(kArchitectureNames, to_lower(setting));
  if (name == kArchitectureNames.end()) {
    fail(ErrorKind::no_device, "NYBBLE_XE_ARCH is '", setting,
         "'; expected xe_lpg, xe_hpg, xe_hpc or xe2");
  }
  return static_cast<Architecture>(name - kArchitectureNames.begin());
}

Architecture choose_architecture(const Capabilities& device, std::optional<Architecture> forced,
                                 std::span<const std::string> built) {
  const auto refuse = [&](const auto&... reason) {
    fail(ErrorKind::no_device, "the ", device.model, reason...);
  };
  if (device.vendor != kIntelVendor) refuse(" does not have an OpenCL runtime of Intel's");
  if (!device.is_gpu && !forced) refuse(" is no GPU, and serves only if NYBBLE_XE_ARCH is set");
  for (const char* extension : kNeededExtensions) {
    if (!device.has(extension)) refuse(" lacks ", extension, "; a newer driver may have it");
  }

  const Architecture native = native_architecture(device);
  const Architecture chosen = forced.value_or(native);
  if (device.is_gpu && engine_of(chosen) != Engine::fma && engine_of(chosen) != engine_of(native)) {
    refuse(" is ", name_of(native), ", and cannot run NYBBLE_XE_ARCH=", name_of(chosen));
  }
  if (std::ranges::find(built, name_of(chosen)) == built.end()) {
    refuse(" needs the kernels of ", name_of(chosen),
           ", which this build left out; add that to NYBBLE_XE_ARCHS");
  }
  return chosen;
}

}  // namespace nybble::xe
