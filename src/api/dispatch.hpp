#pragma once

// What every kind of product does on its way to a back end.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "backend/backend.hpp"

namespace nybble {

/// Includes room to align the caller's pointer.
template <class Work>
std::size_t padded_workspace_size(const Backend& backend, const Work& work,
                                  const Options& options) {
  return backend.workspace_size(work, options) + Buffer::kAlignment;
}

/// Throws unless `given` has the `needed` bytes, and returns it from its first aligned address on.
std::span<std::byte> aligned_workspace(std::span<std::byte> given, std::size_t needed);

/// Checks and aligns the workspace, if there is one, and runs the work.
template <class Work>
void dispatch(const Backend& backend, const Work& work, Options options) {
  if (!options.workspace.empty()) {
    options.workspace =
        aligned_workspace(options.workspace, padded_workspace_size(backend, work, options));
  }
  backend.matmul(work, options);
}

/// Whether `NYBBLE_VERBOSE` is set.
bool is_verbose();
/// "bf16 x int4-g128 M=1 N=4096 K=4096", with the types of `kind`.
std::string describe_product(const Problem& kind, std::int64_t m, std::int64_t n, std::int64_t k);
/// Prints a line about a choice, unless it has been printed before.
void print_once(const std::string& line);

}  // namespace nybble
