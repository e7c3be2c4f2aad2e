// What commands print. Results are records, so that tables and JSON show the same numbers.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "nybble/device.hpp"

namespace nybble::cli {

/// The empty alternative is a figure that was not measured: null in JSON, "-" in a table.
using Value =
    std::variant<std::monostate, bool, std::int64_t, double, std::string, std::vector<std::string>>;

template <class T>
Value optional_value(std::optional<T> figure) {
  return figure ? Value(*figure) : Value();
}

struct Field {
  std::string key;
  Value value;
};
using Record = std::vector<Field>;

Record operator+(Record first, const Record& second);

struct RecordList {
  std::string key;
  std::vector<Record> records;
};

/// Prints one object that holds the fields, and each list as an array of objects.
void print_json(const Record& fields, const std::vector<RecordList>& lists = {});

enum class Style : std::uint8_t { text, number, error, percent, ratio, verdict };

struct Column {
  std::string key;
  std::string heading;
  Style style = Style::text;
  int width = 0;
};

/// Prints rows as they become known, so its columns have fixed widths.
class Table {
 public:
  explicit Table(std::vector<Column> columns);

  void print_headings() const;
  void print_row(const Record& record) const;

 private:
  std::vector<Column> columns_;
};

/// Prints "label  text", with the texts of successive lines aligned.
void print_labelled(std::string_view label, std::string_view text);

bool has_value(const Record& record, std::string_view key);
std::string text_of(const Record& record, std::string_view key, Style style = Style::text);

/// "cpu (AMD EPYC, avx2, 2 threads)", or the like.
std::string describe_device(Device device);

/// Escapes control characters, so that a name from a file cannot steer the terminal.
std::string printable(std::string_view text);

}  // namespace nybble::cli
