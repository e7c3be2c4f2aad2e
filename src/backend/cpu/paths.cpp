#include "backend/cpu/paths.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/text.hpp"

namespace nybble::cpu {
namespace {

#ifdef __x86_64__
enum Register : std::uint8_t { eax, ebx, ecx, edx };

std::array<unsigned, 4> cpuid(unsigned leaf) {
  std::array<unsigned, 4> words{};
  __get_cpuid(leaf, &words[eax], &words[ebx], &words[ecx], &words[edx]);
  return words;
}
#endif

#ifdef NYBBLE_X86_PATHS
// The builtin also checks that the system saves the registers.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("f16c");
}
bool has_avxvnni() { return has_avx2() && __builtin_cpu_supports("avxvnni"); }
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
bool has_avx512bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}
// On Intel's cores `vdpbf16ps` is slower than the two FMAs that it replaces.
bool has_quick_bf16() { return __builtin_cpu_is("amd"); }
[[maybe_unused]] bool has_amx() {
  return has_avx512bf16() && __builtin_cpu_supports("amx-bf16") &&
         __builtin_cpu_supports("amx-int8") && os::enable_amx();
}
#endif

bool always() { return true; }

constexpr std::array kPaths = {
    Path{"generic", always, &generic::kFloat},
#ifdef NYBBLE_X86_PATHS
    Path{"avx2", has_avx2, &avx2::kFloat, &avx2::kInt8},
    Path{"avxvnni", has_avxvnni, &avx2::kFloat, &avxvnni::kInt8},
    Path{"avx512", has_avx512, &avx512::kFloat, &avx512::kInt8},
    Path{.name = "avx512bf16",
         .is_supported = has_avx512bf16,
         .floats = &avx512bf16::kFloat,
         .int8 = &avx512bf16::kInt8,
         .bf16 = &avx512bf16::kBf16,
         .table_bf16 = &avx512bf16::kTableBf16,
         .is_worthwhile = has_quick_bf16},
#ifdef __linux__
    Path{.name = "amx",
         .is_supported = has_amx,
         .floats = &avx512::kFloat,
         .int8 = &avx512::kInt8,
         .bf16 = &amx::kBf16,
         .long_steps = &amx::kLongSteps,
         .bf16_beats_int8_from = 16},
#endif
#endif
#ifdef NYBBLE_ARM_PATHS
    Path{"neon", always, &neon::kFloat},
    Path{"dotprod", os::has_arm_dotprod, &neon::kFloat, &dotprod::kInt8},
    Path{"i8mm", os::has_arm_i8mm, &neon::kFloat, &i8mm::kInt8},
#endif
};

}  // namespace

std::span<const Path> paths() { return kPaths; }

const Path& select_path(std::string_view forced) {
  const std::string name = to_lower(forced);
  for (const Path& path : kPaths | std::views::reverse) {
    if (!(name.empty() || name == path.name) || !path.is_supported()) continue;
    if (!name.empty() || path.is_worthwhile == nullptr || path.is_worthwhile()) return path;
  }
  std::string usable;
  for (const Path& path : kPaths) {
    if (path.is_supported()) usable += concat(usable.empty() ? "" : ", ", path.name);
  }
  const bool built = std::ranges::find(kPaths, name, &Path::name) != kPaths.end();
  fail(ErrorKind::no_device, "NYBBLE_CPU_ISA is '", forced, "', which this ",
       built ? "CPU cannot run" : "build does not hold", "; expected one of ", usable);
}

std::string processor_name() {
#ifdef __x86_64__
  const std::array<std::array<unsigned, 4>, 4> words = {cpuid(0x80000002), cpuid(0x80000003),
                                                        cpuid(0x80000004)};
  const std::string_view name = reinterpret_cast<const char*>(words.data());
  const std::size_t first = name.find_first_not_of(' ');
  if (first == std::string_view::npos) return "x86-64";
  return std::string(name.substr(first, name.find_last_not_of(' ') + 1 - first));
#elif defined(__aarch64__)
  return "AArch64";
#else
  return "CPU";
#endif
}

}  // namespace nybble::cpu
