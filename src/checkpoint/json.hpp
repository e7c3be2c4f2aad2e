#pragma once

// A small face on nlohmann/json, which only json.cpp then has to compile.

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace nybble {

/// A value in a parsed document, or the absence of one; null counts as absent. A value of the wrong
/// type is an `ErrorKind::bad_file` that names its key.
class Json {
 public:
  static constexpr std::size_t kMaxBytes = 100'000'000;
  static constexpr std::size_t kMaxValues = 1 << 22;
  static constexpr int kMaxDepth = 64;

  Json() = default;
  /// The document must be an object. Python's NaN and Infinity are read as empty arrays.
  static Json parse(std::string_view text);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] bool is_string() const;
  /// Absent if this is absent, or lacks the key.
  Json operator[](std::string_view key) const;
  /// This, or `other` if this is absent.
  Json operator|(const Json& other) const { return *this ? *this : other; }

  [[nodiscard]] const std::string& key() const { return key_; }
  [[nodiscard]] std::string string() const;
  [[nodiscard]] std::string string_or(std::string_view otherwise) const;
  [[nodiscard]] bool boolean_or(bool otherwise) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  /// The members of an object or the items of an array, and none if this is absent.
  [[nodiscard]] std::vector<Json> children() const;

 private:
  [[nodiscard]] Json child(const nlohmann::json& value, std::string key) const;
  void expect_kind(bool right, std::string_view expected) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string key_;
};

/// `text` as a JSON string, quotes included. Throws unless it is UTF-8.
std::string json_string(std::string_view text);

/// The same document, indented.
std::string indented_json(std::string_view text);

}  // namespace nybble
