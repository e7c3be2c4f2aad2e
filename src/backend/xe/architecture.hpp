#pragma once

// Which kernels a device gets, from what it reports. Nothing here calls OpenCL.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "backend/xe/kernels/interface.h"

namespace nybble::xe {

enum class Architecture : std::uint8_t { xe_lpg, xe_hpg, xe_hpc, xe2 };
inline constexpr std::array<std::string_view, 4> kArchitectureNames = {"xe_lpg", "xe_hpg", "xe_hpc",
                                                                       "xe2"};

constexpr std::string_view name_of(Architecture architecture) {
  return kArchitectureNames.at(static_cast<std::size_t>(architecture));
}

enum class Engine : std::uint8_t { fma = ENGINE_FMA, dpas8 = ENGINE_DPAS8, dpas16 = ENGINE_DPAS16 };

constexpr Engine engine_of(Architecture architecture) {
  if (architecture == Architecture::xe_lpg) return Engine::fma;
  return architecture == Architecture::xe_hpg ? Engine::dpas8 : Engine::dpas16;
}

inline constexpr std::uint32_t kIntelVendor = 0x8086;

struct Capabilities {
  std::string model;
  std::uint32_t vendor = 0;
  bool is_gpu = false;
  std::uint32_t ip_version = 0;  ///< Generation << 22 | release << 14 | revision; 0 if unknown.
  std::string extensions;        ///< Names between spaces.
  int least_sub_group = 0;

  [[nodiscard]] bool has(std::string_view extension) const;
};

/// What `NYBBLE_XE_ARCH` names, if anything. Throws if that is no architecture.
std::optional<Architecture> parse_forced(const char* setting);

/// Throws `ErrorKind::no_device`, with the reason, unless the device can run one of the `built`
/// architectures. A CPU runs any, on a model, but only if it is `forced`.
Architecture choose_architecture(const Capabilities& device, std::optional<Architecture> forced,
                                 std::span<const std::string> built);

}  // namespace nybble::xe
