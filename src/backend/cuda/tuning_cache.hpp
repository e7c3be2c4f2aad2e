#pragma once

// The winners that `tune` found, as a text file with one on each line. It only ever names a plan
// among a job's candidates, so nothing that it holds can make a result wrong.

#include <atomic>
#include <deque>
#include <filesystem>
#include <mutex>
#include <span>
#include <string>

#include "backend/cuda/winners.hpp"

namespace nybble::cuda {

/// Of this back end's sources and their compiler. The build writes it.
const char* build_digest();

/// Empty if the user has no folder for caches.
std::filesystem::path tuning_cache_path(const std::string& model, const Capabilities& gpu);

class TuningCache {
 public:
  /// Reads the file, or what there is of it that makes sense.
  explicit TuningCache(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// They stay as they are, and where they are, while this lives.
  [[nodiscard]] const Winners& winners() const { return *latest_; }

  /// Adds to the file, and to `winners`. Throws if the file cannot be written.
  void add(std::span<const Winner> found);

 private:
  std::filesystem::path path_;
  std::mutex adding_;
  std::deque<Winners> versions_;
  std::atomic<const Winners*> latest_;
};

}  // namespace nybble::cuda
