#include "checkpoint/json.hpp"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "checkpoint/model_files.hpp"

namespace nybble {
namespace {

/// Bounds what parsing will allocate, and overwrites the words that Python adds to JSON.
std::string screened(std::string_view text) {
  expect(text.size() <= Json::kMaxBytes, "the JSON has ", text.size(), " bytes; the limit is ",
         Json::kMaxBytes);
  expect(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"),
         "the JSON is in UTF-16; expected UTF-8");
  std::string result(text);
  std::size_t values = 0;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string || c == '"') {
      if (c == '\\') ++i;
      if (c == '"') in_string = !in_string;
      continue;
    }
    if (c == '{' || c == '[') ++depth;
    if (c == '}' || c == ']') --depth;
    if (c == '{' || c == '[' || c == ',') ++values;
    expect(depth <= Json::kMaxDepth, "the JSON is nested over ", Json::kMaxDepth, " deep");
    expect(values <= Json::kMaxValues, "the JSON has over ", Json::kMaxValues, " values");
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (c != word.front() || !text.substr(i).starts_with(word)) continue;
      result.replace(i, word.size(), std::string_view("[]       ").substr(0, word.size()));
      i += word.size() - 1;
    }
  }
  return result;
}

}  // namespace

Json Json::parse(std::string_view text) {
  Json document;
  document.key_ = "the document";
  try {
    document.value_ = std::make_shared<nlohmann::json>(nlohmann::json::parse(screened(text)));
  } catch (const nlohmann::json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    fail(ErrorKind::bad_file, "the JSON is ", error.byte > text.size() ? "cut off" : "not valid",
         " at line ", std::ranges::count(before, '\n') + 1, ", column ",
         before.size() - before.rfind('\n'));
  } catch (const nlohmann::json::out_of_range&) {
    fail(ErrorKind::bad_file, "the JSON holds a number too large for a double");
  }
  document.expect_kind(document.value_->is_object(), "an object");
  return document;
}

Json Json::child(const nlohmann::json& value, std::string key) const {
  Json result;
  if (!value.is_null()) result.value_ = {value_, &value};
  result.key_ = std::move(key);
  return result;
}

void Json::expect_kind(bool right, std::string_view expected) const {
  if (right) return;
  std::string found = "missing";
  if (*this) {
    constexpr std::size_t kLongest = 60;
    found = value_->is_structured() ? concat("an ", value_->type_name())
                                    : value_->dump(-1, ' ', true).substr(0, kLongest);
  }
  fail(ErrorKind::bad_file, "'", key_, "' is ", found, "; expected ", expected);
}

bool Json::is_string() const { return *this && value_->is_string(); }

Json Json::operator[](std::string_view key) const {
  std::string name(key);
  if (!*this) return child({}, name);
  expect_kind(value_->is_object(), "an object");
  const auto found = value_->find(name);
  return found != value_->end() ? child(*found, name) : child({}, name);
}

std::string Json::string() const {
  expect_kind(is_string(), "a string");
  return value_->get<std::string>();
}

std::string Json::string_or(std::string_view otherwise) const {
  return *this ? string() : std::string(otherwise);
}

bool Json::boolean_or(bool otherwise) const {
  if (!*this) return otherwise;
  expect_kind(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

double Json::number() const {
  expect_kind(*this && value_->is_number(), "a number");
  return value_->get<double>();
}

std::int64_t Json::integer() const {
  expect_kind(*this && value_->is_number_integer() && value_->get<double>() < 0x1p62,
              "a whole number below 2^62");
  return value_->get<std::int64_t>();
}

std::vector<std::int64_t> Json::integers() const {
  expect_kind(*this && value_->is_array(), "an array");
  std::vector<std::int64_t> numbers;
  for (const nlohmann::json& item : *value_) numbers.push_back(child(item, key_).integer());
  return numbers;
}

std::vector<Json> Json::children() const {
  std::vector<Json> result;
  if (!*this) return result;
  expect_kind(value_->is_structured(), "an object or an array");
  for (auto item = value_->begin(); item != value_->end(); ++item) {
    result.push_back(child(*item, value_->is_object() ? item.key() : key_));
  }
  return result;
}

std::string json_string(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    fail(ErrorKind::bad_file, "a name is not valid UTF-8");
  }
}

std::string indented_json(std::string_view text) { return nlohmann::json::parse(text).dump(2); }

}  // namespace nybble
