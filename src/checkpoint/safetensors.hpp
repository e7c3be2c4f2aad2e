#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model_files.hpp"

namespace nybble {

inline constexpr std::string_view kIndexFileName = "model.safetensors.index.json";

/// Checks a whole file's header against its size. The tensors point into `bytes`.
std::vector<StoredTensor> read_safetensors(std::span<const std::uint8_t> bytes);

/// For each tensor of a sharded model, the name of its file.
using ShardIndex = std::map<std::string, std::string>;
ShardIndex read_index(std::string_view text);
std::string index_text(const ShardIndex& index, std::int64_t total_bytes);

/// A tensor that is yet to be written.
struct TensorHeader {
  std::string name;
  std::string type_name;
  Shape shape;
  std::int64_t bytes = 0;

  static TensorHeader of(std::string name, ElementType type, Shape shape);
};

/// Writes a file's header at once, and its tensors in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(std::filesystem::path path, std::vector<TensorHeader> tensors);

  /// Continues the tensor where its last bytes ended.
  void append(const std::string& name, std::span<const std::uint8_t> bytes);
  /// Throws unless every tensor is complete.
  void finish();

 private:
  struct Unwritten {
    std::int64_t begin;
    std::int64_t end;
  };

  void check_stream() const;

  std::filesystem::path path_;
  std::ofstream stream_;
  std::int64_t data_start_ = 0;
  std::int64_t position_ = 0;
  std::map<std::string, Unwritten> unwritten_;
};

}  // namespace nybble
