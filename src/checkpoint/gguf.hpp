#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/model_files.hpp"

namespace nybble {

struct GgufFile {
  std::vector<StoredTensor> tensors;
  int split_count = 1;  ///< How many files the model has.
};

/// Checks a whole file's header against its size. The tensors point into `bytes`.
GgufFile read_gguf(std::span<const std::uint8_t> bytes);

}  // namespace nybble
