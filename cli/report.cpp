#include "report.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "nybble/context.hpp"

namespace nybble::cli {
namespace {

using Json = nlohmann::ordered_json;

Json to_object(const Record& record) {
  Json object = Json::object();
  for (const Field& field : record) {
    object[field.key] = std::visit(
        []<class T>(const T& value) {
          if constexpr (std::is_same_v<T, std::monostate>) {
            return Json();
          } else {
            return Json(value);
          }
        },
        field.value);
  }
  return object;
}

std::string number_text(double number, Style style) {
  std::ostringstream text;
  text << std::fixed;
  switch (style) {
    case Style::error: text << std::scientific << std::setprecision(1) << number; break;
    case Style::percent: text << std::setprecision(0) << number * 100 << '%'; break;
    case Style::ratio: text << std::setprecision(2) << number << 'x'; break;
    default: text << std::setprecision(std::fabs(number) < 100 ? 2 : 1) << number;
  }
  return text.str();
}

Value value_of(const Record& record, std::string_view key) {
  const auto field = std::ranges::find(record, key, &Field::key);
  return field != record.end() ? field->value : Value();
}

template <class Cell>
void print_line(const std::vector<Column>& columns, const Cell& cell) {
  std::ostringstream line;
  for (const Column& column : columns) {
    line << (column.style == Style::text ? std::left : std::right) << std::setw(column.width)
         << cell(column) << "  ";
  }
  const std::string text = line.str();
  std::cout << text.substr(0, text.find_last_not_of(' ') + 1) << '\n' << std::flush;
}

}  // namespace

Record operator+(Record first, const Record& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void print_json(const Record& fields, const std::vector<RecordList>& lists) {
  Json object = to_object(fields);
  for (const RecordList& list : lists) {
    Json& array = object[list.key] = Json::array();
    for (const Record& record : list.records) array.push_back(to_object(record));
  }
  std::cout << object.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
}

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)) {
  for (Column& column : columns_) {
    column.width = std::max(column.width, static_cast<int>(column.heading.size()));
  }
}

void Table::print_headings() const {
  print_line(columns_, [](const Column& column) { return column.heading; });
}

void Table::print_row(const Record& record) const {
  print_line(columns_,
             [&](const Column& column) { return text_of(record, column.key, column.style); });
}

void print_labelled(std::string_view label, std::string_view text) {
  std::cout << std::left << std::setw(12) << label << ' ' << text << '\n' << std::flush;
}

bool has_value(const Record& record, std::string_view key) {
  return !std::holds_alternative<std::monostate>(value_of(record, key));
}

std::string text_of(const Record& record, std::string_view key, Style style) {
  const Value value = value_of(record, key);
  if (const auto* number = std::get_if<double>(&value)) return number_text(*number, style);
  if (const auto* count = std::get_if<std::int64_t>(&value)) return std::to_string(*count);
  if (const auto* text = std::get_if<std::string>(&value)) return printable(*text);
  if (const auto* flag = std::get_if<bool>(&value)) {
    if (style == Style::verdict) return *flag ? "ok" : "FAILED";
    return *flag ? "yes" : "no";
  }
  if (const auto* items = std::get_if<std::vector<std::string>>(&value)) {
    std::string list;
    for (const std::string& item : *items) list += (list.empty() ? "" : " ") + printable(item);
    return list.empty() ? "none" : list;
  }
  return "-";
}

std::string describe_device(Device device) {
  const DeviceInfo info = device_info(device);
  const auto counted = [](int count, const char* unit) {
    return std::to_string(count) + ' ' + unit + (count == 1 ? "" : "s");
  };
  const char* unit = device.kind == DeviceKind::xe ? "compute unit" : "multiprocessor";
  const std::string cores =
      device == Device{} ? counted(num_threads(), "thread") : counted(info.cores, unit);
  return device.name() + " (" + info.model + ", " + info.path + ", " + cores + ")";
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const auto byte = [&](std::size_t i) -> unsigned {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };
  // Terminals also obey U+0080 to U+009F, which take two bytes.
  const auto starts_wide_control = [&](std::size_t i) {
    return byte(i) == 0xC2 && (byte(i + 1) & 0xE0) == 0x80;
  };
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (byte(i) < 0x20 || byte(i) == 0x7F || starts_wide_control(i) || starts_wide_control(i - 1)) {
      safe += {'\\', 'x', kDigits[byte(i) >> 4], kDigits[byte(i) & 0xF]};
    } else {
      safe += text[i];
    }
  }
  return safe;
}

}  // namespace nybble::cli
