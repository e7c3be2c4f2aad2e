#pragma once

// The tensors in a model's files, whatever their container.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/import/tensor.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"

namespace nybble {

// Limits on what a header may claim; docs/checkpoints.md states them.
inline constexpr std::int64_t kMaxTensors = 1 << 20;
inline constexpr std::int64_t kMaxNameBytes = 1024;
inline constexpr std::int64_t kMaxRank = 8;

/// Checks a fact about a file's contents.
template <class... Parts>
void expect(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::bad_file, parts...);
}

/// Runs `body`, and puts `place` before any error. A bad argument here came from a file.
template <class Body>
auto within(std::string_view place, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    fail(error.kind() == ErrorKind::invalid_argument ? ErrorKind::bad_file : error.kind(), place,
         ": ", error.what());
  }
}

struct StoredTensor {
  /// Its bytes, where `ElementType` lacks the type: a row of GGUF blocks is a row of bytes.
  Tensor tensor;
  std::string type_name;  ///< As the container calls it.
  Shape shape;            ///< In elements of that type.
  bool opaque = false;    ///< The bytes are of a type that no importer may take for u8.
  int file = 0;
};

struct MappedFile {
  std::filesystem::path path;
  os::Mapping mapping;
};

struct ModelFiles {
  enum class Container : std::uint8_t { safetensors, gguf };

  Container container = Container::safetensors;
  std::filesystem::path folder;
  bool lone_shard = false;  ///< One file of several was opened, so layers may be incomplete.
  std::vector<MappedFile> files;
  std::map<std::string, StoredTensor, std::less<>> tensors;

  static ModelFiles open(const std::filesystem::path& path);

  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  [[nodiscard]] std::string file_of(const StoredTensor& stored) const {
    return files[stored.file].path.string();
  }
};

/// The path, or if nothing is there, the file whose name differs only in the case of its letters.
std::filesystem::path in_any_case(const std::filesystem::path& path);
/// Whether the name has a lower-case `ending`, in any case.
bool has_ending(const std::filesystem::path& path, std::string_view ending);

/// "model-00001-of-00003.safetensors"
std::string shard_file_name(std::string_view stem, int index, int count,
                            std::string_view extension);

inline std::string_view as_text(std::span<const std::uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace nybble
