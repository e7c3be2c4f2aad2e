#pragma once

// Which program multiplies a problem. Nothing here calls OpenCL.

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/xe/architecture.hpp"
#include "nybble/format.hpp"
#include "nybble/view.hpp"

namespace nybble::xe {

enum class Loop : std::uint8_t {
  one_row = LOOP_ONE_ROW,
  few_rows = LOOP_FEW_ROWS,
  many_rows = LOOP_MANY_ROWS,
  plain = LOOP_PLAIN,
  none = LOOP_NONE,
};

/// What a tuned kernel knows of a format when it is compiled.
enum class Scheme : std::uint8_t {
  int4 = SCHEME_INT4,
  int8 = SCHEME_INT8,
  table = SCHEME_TABLE,
  table_g16 = SCHEME_TABLE_G16,
};

/// One compilation of the source.
struct Program {
  Loop loop = Loop::none;
  Engine engine = Engine::fma;
  Scheme scheme = Scheme::int4;
  DType type = DType::f32;  ///< Of staged activations.

  /// As CMakeLists.txt has it: "plain", or "many_rows-dpas16-int4-f16".
  [[nodiscard]] std::string name() const;

  [[nodiscard]] int block_tokens() const;
  /// What a work-group is made of, and what it covers of A and of B.
  [[nodiscard]] int group_items() const;
  [[nodiscard]] int group_tokens() const;
  [[nodiscard]] int group_rows() const;

  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the ordering's 0 for a pointer.
  auto operator<=>(const Program&) const = default;
};

inline constexpr Program kPlain{Loop::plain};
inline constexpr Program kSteps{Loop::none};

/// For a packed B, and an A of this type.
Program choose_program(Engine engine, const MatrixSpec& b, DType a, std::int64_t tokens,
                       bool batch_invariant);

/// The tuned programs that `choose_program` may return for a weight.
std::vector<Program> tuned_programs(Engine engine, const MatrixSpec& b);

}  // namespace nybble::xe
