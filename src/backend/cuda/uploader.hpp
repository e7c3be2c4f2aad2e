#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>

#include "nybble/context.hpp"

namespace nybble::cuda {

/// Copies host memory to a GPU. The driver would take it through pinned memory on one thread, at a
/// fraction of the bus's speed; this does so on several.
class Uploader {
 public:
  /// The GPU must be current. Returns once the bytes have arrived.
  void upload(void* to, std::span<const std::byte> from, const Context& context);

 private:
  std::mutex using_pinned_;
  std::shared_ptr<void> pinned_;  ///< Kept from its first use on, as pinning is slow.
};

}  // namespace nybble::cuda
