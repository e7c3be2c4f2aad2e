#include "nybble/format.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <sstream>
#include <utility>

#include "format/element.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

struct NamedFormat {
  std::string_view name;
  Format format;
};

constexpr Format ggml(Code code, int bits, int group, Scale scale, Offset offset = Offset::none) {
  return {code, bits, group, scale, offset, 1, true};
}

/// A name is one of these, then suffixes for what differs from it.
constexpr std::array<NamedFormat, 28> kBaseFormats = {{
    {"int2", {Code::integer, 2}},
    {"int3", {Code::integer, 3}},
    {"int4", {Code::integer, 4}},
    {"int5", {Code::integer, 5}},
    {"int6", {Code::integer, 6}},
    {"int8", {Code::integer, 8}},
    {"nf4", {Code::nf4, 4, 64, Scale::f32}},
    {"table4", {Code::table, 4, 64, Scale::f32}},
    {"nvfp4", {Code::e2m1, 4, 16, Scale::e4m3}},
    {"mxfp4", {Code::e2m1, 4, 32, Scale::e8m0}},
    {"mxfp6", {Code::e3m2, 6, 32, Scale::e8m0}},
    {"mxfp6-e2m3", {Code::e2m3, 6, 32, Scale::e8m0}},
    {"fp8", {Code::e4m3, 8, 0, Scale::f32}},
    {"fp8-block", {Code::e4m3, 8, 128, Scale::f32, Offset::none, 128}},
    {"mxfp8", {Code::e4m3, 8, 32, Scale::e8m0}},
    {"mxfp8-e5m2", {Code::e5m2, 8, 32, Scale::e8m0}},
    {"q4_0", ggml(Code::integer, 4, 32, Scale::f16)},
    {"q4_1", ggml(Code::integer, 4, 32, Scale::f16, Offset::bias)},
    {"q5_0", ggml(Code::integer, 5, 32, Scale::f16)},
    {"q5_1", ggml(Code::integer, 5, 32, Scale::f16, Offset::bias)},
    {"q8_0", ggml(Code::integer, 8, 32, Scale::f16)},
    {"q2_k", ggml(Code::integer, 2, 16, Scale::block_uint4, Offset::block_min)},
    {"q3_k", ggml(Code::integer, 3, 16, Scale::block_int8)},
    {"q4_k", ggml(Code::integer, 4, 32, Scale::block_int8, Offset::block_min)},
    {"q5_k", ggml(Code::integer, 5, 32, Scale::block_int8, Offset::block_min)},
    {"q6_k", ggml(Code::integer, 6, 16, Scale::block_int8)},
    {"iq4_nl", ggml(Code::iq4, 4, 32, Scale::f16)},
    {"iq4_xs", ggml(Code::iq4, 4, 32, Scale::block_int8)},
}};

// In the order of their enumerations.
constexpr std::array<std::string_view, 8> kScaleSuffixes = {"f32",  "f16",  "bf16", "e4m3",
                                                            "e8m0", "sub8", "sub4", "dq"};
constexpr std::array<std::string_view, 5> kOffsetSuffixes = {"sym", "zp", "fzp", "bias", "min"};

template <class Enum, std::size_t kCount>
bool read_choice(std::string_view word, const std::array<std::string_view, kCount>& words,
                 Enum& choice) {
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) choice = static_cast<Enum>(found - words.begin());
  return found != words.end();
}

bool read_number(std::string_view word, char prefix, int& number) {
  const auto value = word.starts_with(prefix) ? parse_int(word.substr(1)) : std::nullopt;
  if (value) number = *value;
  return value.has_value();
}

std::optional<Format> read_name(const std::string& name, const NamedFormat& base) {
  if (name == base.name) return base.format;
  if (!name.starts_with(concat(base.name, '-')) || name.ends_with('-')) return std::nullopt;
  Format format = base.format;
  std::istringstream suffixes(name.substr(base.name.size() + 1));
  for (std::string word; std::getline(suffixes, word, '-');) {
    if (!read_number(word, 'g', format.group) && !read_number(word, 'r', format.scale_rows) &&
        !read_choice(word, kOffsetSuffixes, format.offset) &&
        !read_choice(word, kScaleSuffixes, format.scale)) {
      return std::nullopt;
    }
  }
  return format;
}

std::string suffixes_from(const Format& base, const Format& format) {
  std::string text;
  if (format.group != base.group) text += concat("-g", format.group);
  if (format.scale_rows != base.scale_rows) text += concat("-r", format.scale_rows);
  if (format.offset != base.offset) {
    text += concat('-', kOffsetSuffixes.at(std::to_underlying(format.offset)));
  }
  if (format.scale != base.scale) {
    text += concat('-', kScaleSuffixes.at(std::to_underlying(format.scale)));
  }
  return text;
}

}  // namespace

Format Format::parse(std::string_view name) {
  const std::string lower = to_lower(name);
  std::string known;
  for (const NamedFormat& base : kBaseFormats) {
    if (const auto format = read_name(lower, base)) {
      format->validate();
      return *format;
    }
    known += concat(known.empty() ? "" : ", ", base.name);
  }
  fail(ErrorKind::invalid_argument, "unknown format '", name, "'; expected one of ", known,
       ", with -g<size> for groups and -zp for zero points");
}

std::string Format::name() const {
  std::string shortest;
  // A GGUF name says more than the structure does, so it is tried first and only where it applies.
  for (const bool match_origin : {true, false}) {
    for (const auto& [base_name, base] : kBaseFormats) {
      if (base.code != code || base.bits != bits || (match_origin && base.ggml != ggml)) continue;
      const std::string candidate = concat(base_name, suffixes_from(base, *this));
      if (shortest.empty() || candidate.size() < shortest.size()) shortest = candidate;
    }
    if (!shortest.empty()) break;
  }
  return shortest;
}

void Format::validate() const {
  require(std::ranges::any_of(kBaseFormats,
                              [&](const NamedFormat& base) {
                                return base.format.code == code && base.format.bits == bits;
                              }),
          "a format of this kind cannot have ", bits, "-bit codes");
  require(group >= 0 && group % 16 == 0 && group <= kMaxDimension, "the group size is ", group,
          "; expected a multiple of 16");
  require(scale_rows >= 1, "a scale spans ", scale_rows, " rows; expected at least 1");
  require(offset == Offset::none || code == Code::integer,
          "only integer formats can have zero points or offsets");
  require(is_float(scale) || offset == Offset::none || offset == Offset::block_min,
          "zero points and biases need f32, f16 or bf16 scales");
  require(has_blocks() || offset != Offset::block_min, "block minima need block scales");
  require(scale != Scale::block_uint4 || offset == Offset::block_min,
          "4-bit block scales need block minima");
  require(!has_blocks() || group == 16 || group == 32, "the group size is ", group,
          "; block scales need 16 or 32");
}

void MatrixSpec::validate() const {
  format.validate();
  require(rows >= 1 && cols >= 1 && rows <= kMaxDimension && cols <= kMaxDimension,
          "the weight's shape is [", rows, ",", cols, "]; expected N and K from 1 to ",
          kMaxDimension);
  require(permuted_cols == 0 || (permuted_cols >= cols && permuted_cols <= kMaxDimension),
          "the permutation has ", permuted_cols, " entries; expected from K = ", cols, " to ",
          kMaxDimension);
}

}  // namespace nybble
