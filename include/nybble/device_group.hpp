#pragma once

// Groups of products whose shapes and pointers the host never sees.

#include <cstddef>
#include <cstdint>
#include <string>

#include "nybble/export.h"
#include "nybble/matmul.hpp"

namespace nybble {

/// What differs between the products of a `DeviceGroup`. Strides count as those of the views do:
/// elements for floats, and bytes for codes. Plain data, which a kernel may write.
struct NYBBLE_API GroupMember {
  std::int32_t m = 0;
  std::int32_t n = 0;
  std::int32_t k = 0;
  std::int32_t permuted_cols = 0;  ///< That of a packed B's spec.
  float alpha = 1;
  float beta = 0;
  const void* a = nullptr;
  const void* b = nullptr;     ///< A packed matrix's bytes, or an unpacked one's codes.
  const void* c = nullptr;     ///< Not read if beta is 0.
  const void* bias = nullptr;  ///< May be null.
  void* d = nullptr;
  const void* a_scales = nullptr;
  const void* b_scales = nullptr;
  void* d_scales = nullptr;
  std::int64_t a_stride = 0;
  std::int64_t b_stride = 0;
  std::int64_t c_stride = 0;
  std::int64_t d_stride = 0;

  /// The member that stands for a problem, for the caller to copy to the device.
  static GroupMember of(const Problem& problem);
};

struct DeviceGroup {
  /// In the device's memory, and read when the kernel runs. Nothing can check their pointers.
  const GroupMember* members = nullptr;
  std::int64_t count = 0;
  /// Gives what the members share: the device, every type, format and scale layout, the global
  /// scales, `device_alpha`, the activation and the gating. Its shapes, and the pointers that
  /// members have, are not used. It has no `device_rows` and no `norm`.
  Problem pattern;
  /// A member with a size above these, or below 1, is skipped. `max_k` bounds `permuted_cols` too.
  std::int64_t max_m = 0;
  std::int64_t max_n = 0;
  std::int64_t max_k = 0;
};

/// Whether the problem shares with the pattern all that a member does not say.
NYBBLE_API bool fits_pattern(const Problem& problem, const Problem& pattern);

NYBBLE_API void matmul(const DeviceGroup& group, const Options& options = {});
NYBBLE_API std::size_t workspace_size(const DeviceGroup& group, const Options& options = {});
/// The kernel that takes a member of the largest sizes.
NYBBLE_API std::string kernel_name(const DeviceGroup& group, const Options& options = {});

}  // namespace nybble
