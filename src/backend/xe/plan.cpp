#include "backend/xe/plan.hpp"

#include <array>
#include <optional>

#include "support/fail.hpp"

namespace nybble::xe {
namespace {

template <class Enum>
constexpr int number(Enum value) {
  return static_cast<int>(value);
}

std::optional<Scheme> scheme_of(const Format& format) {
  if (format.has_blocks()) return std::nullopt;
  const bool whole_tiles = format.group % TILE_COLS == 0;
  if (format.has_code_table() || format.code == Code::e2m1) {
    return whole_tiles ? Scheme::table : Scheme::table_g16;
  }
  const bool whole_offsets = format.offset == Offset::none || format.offset == Offset::zero_point;
  if (format.code != Code::integer || !whole_tiles || !whole_offsets) return std::nullopt;
  if (format.bits == 4) return Scheme::int4;
  return format.bits == 8 ? std::optional(Scheme::int8) : std::nullopt;
}

/// The loops that split K decode B again for each block of tokens, and the other leaves most of a
/// GPU idle until there are many. Where they meet is reckoned from instruction counts.
Loop loop_for(Engine engine, std::int64_t tokens) {
  if (tokens <= 2) return Loop::one_row;
  return tokens <= (engine == Engine::fma ? 24 : 64) ? Loop::few_rows : Loop::many_rows;
}

Program tuned_program(Engine engine, const MatrixSpec& b, DType a, Loop loop) {
  const std::optional<Scheme> scheme = scheme_of(b.format);
  if (!scheme) return kPlain;
  if (engine == Engine::fma) return {loop, engine, *scheme, DType::f32};
  // `dpas` takes a table rounded to 16 bits, which averages out only over some columns.
  const bool needs_f32 = a == DType::f32 || (b.format.has_code_table() && b.cols < TILE_COLS);
  return needs_f32 ? kPlain : Program{loop, engine, *scheme, a};
}

}  // namespace

std::string Program::name() const {
  constexpr std::array kLoops = {"one_row", "few_rows", "many_rows", "plain", "none"};
  constexpr std::array kEngines = {"fma", "dpas8", "dpas16"};
  constexpr std::array kSchemes = {"int4", "int8", "table", "table_g16"};
  if (*this == kPlain || *this == kSteps) return kLoops.at(number(loop));
  return concat(kLoops.at(number(loop)), '-', kEngines.at(number(engine)), '-',
                kSchemes.at(number(scheme)), '-', name_of(type));
}

int Program::block_tokens() const { return BLOCK_TOKENS_OF(number(engine), number(loop)); }

int Program::group_items() const { return SUB_GROUPS * LANES_OF(number(engine)); }

int Program::group_tokens() const { return GROUP_BLOCKS_OF(number(loop)) * block_tokens(); }

int Program::group_rows() const {
  return GROUP_COLUMNS_OF(number(loop)) * PANELS_OF(number(engine), number(loop)) * PANEL_ROWS;
}

Program choose_program(Engine engine, const MatrixSpec& b, DType a, std::int64_t tokens,
                       bool batch_invariant) {
  return tuned_program(engine, b, a, batch_invariant ? Loop::few_rows : loop_for(engine, tokens));
}

std::vector<Program> tuned_programs(Engine engine, const MatrixSpec& b) {
  std::vector<Program> programs;
  for (const Loop loop : {Loop::one_row, Loop::few_rows, Loop::many_rows}) {
    for (const DType a : {DType::f16, DType::bf16}) {
      const Program program = tuned_program(engine, b, a, loop);
      if (program != kPlain) programs.push_back(program);
    }
  }
  return programs;
}

}  // namespace nybble::xe
