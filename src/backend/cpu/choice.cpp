#include "backend/cpu/choice.hpp"

#include <algorithm>
#include <array>

#include "backend/problem.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble::cpu {
namespace {

/// Over fewer columns the errors of weights rounded to bf16 need not average out.
constexpr std::int64_t kLeastBf16Cols = 32;
/// For fewer, the f32 loop for few rows is the quicker.
constexpr std::int64_t kLeastBf16Rows = 5;
/// Beyond, decoding once is the quicker.
constexpr std::int64_t kMostTableRows = 12;

/// True if a code alone gives a value that bf16 holds, or nearly. Any other table than NF4's
/// might round badly.
bool has_bf16_table(const Format& format) {
  using enum Code;
  if (has_zeros(format)) return false;
  if (format.code == integer) return format.bits == 4;
  return std::ranges::contains(std::array{nf4, iq4, e2m1, e2m3, e3m2, e4m3, e5m2}, format.code);
}

/// True if int8 holds every code's value exactly. Weights are never rounded to fit.
bool has_integer_values(const Format& format) {
  return format.code == Code::integer || format.code == Code::iq4 || format.code == Code::e2m1;
}

/// `few_rows` sums the codes' and the offsets' shares apart. With very few columns, every weight of
/// a row may be far smaller than either, and the rounding of the two sums then swamps it.
bool offsets_may_cancel(const MatrixSpec& b) {
  return b.cols < 16 && b.format.offset != Offset::none && b.format.offset != Offset::zero_point;
}

Choice by_rows(const Loops& loops, bool few, std::string_view arithmetic) {
  if (few) return {&loops.few_rows, "few_rows", arithmetic};
  return {&loops.many_rows, "many_rows", arithmetic};
}

}  // namespace

bool a_fits_bytes(const Problem& problem, const MatrixSpec& b) {
  if (!problem.scaled_a) return false;
  const Format& a = problem.scaled_a->format;
  return a.code == Code::e2m1 && a.scale == Scale::e4m3 && b.format.code == Code::e2m1 &&
         a.group == b.format.group && b.permuted_cols == 0;
}

Choice choose_loop(const Path& path, const Problem& problem, const Options& options) {
  const std::int64_t rows = problem.m();
  const MatrixSpec b = spec_of_b(problem);
  const bool fast = options.precision == Precision::fast;
  const bool bf16_suffices =
      problem.scaled_a ? decodes_to_bf16(problem.scaled_a->format) && decodes_to_bf16(b.format)
                       : problem.a.dtype == DType::bf16;
  const bool may_use_bf16 = path.bf16 != nullptr && (fast || bf16_suffices) &&
                            !options.batch_invariant && b.cols >= kLeastBf16Cols;
  const Choice bf16 = {path.bf16, "many_rows", "bf16"};

  if ((fast || a_fits_bytes(problem, b)) && path.int8 != nullptr && has_integer_values(b.format)) {
    // Integer sums are exact, so all of these loops give the same bits.
    const bool few = rows <= path.int8->most_few_rows;
    if (!few && path.long_steps != nullptr && step_cols_of(b.format) == kMaxStepCols)
      return {path.long_steps, "long_steps", "int8"};
    const int limit = path.bf16_beats_int8_from;
    return may_use_bf16 && limit != 0 && rows >= limit ? bf16 : by_rows(*path.int8, few, "int8");
  }
  if (may_use_bf16 && path.table_bf16 != nullptr && rows <= kMostTableRows &&
      has_bf16_table(b.format))
    return {path.table_bf16, "few_rows", "bf16"};
  if (may_use_bf16 && rows >= kLeastBf16Rows) return bf16;
  // The float loops apply scales in different places, so a row's bits depend on the loop.
  const Loops& loops = path.floats->loops;
  const bool few =
      (rows <= loops.most_few_rows || options.batch_invariant) && !offsets_may_cancel(b);
  return by_rows(loops, few, "f32");
}

std::string kernel_name(const Path& path, const Choice& choice) {
  return concat("cpu/", path.name, '/', choice.loop_name, '/', choice.arithmetic);
}

Blocking choose_blocking(const Loop& loop, const PackedLayout& layout, std::int64_t rows,
                         int threads) {
  // A thread is woken only for several microseconds of work. Reading and decoding a weight costs
  // about as much as multiplying it by `kRowsPerRead` rows.
  constexpr double kProductsPerWorker = 1 << 19;
  constexpr std::int64_t kRowsPerRead = 4;
  constexpr std::int64_t kProductsPerClaim = 1 << 25;
  // What stays in any L2 beside the stream of weights.
  constexpr std::int64_t kResidentBytes = 256 << 10;

  const double products = static_cast<double>(layout.padded_rows() * layout.padded_cols()) *
                          static_cast<double>(rows + kRowsPerRead);
  const auto workers =
      static_cast<std::int64_t>(std::clamp<double>(products / kProductsPerWorker, 1, threads));
  const std::int64_t strips = layout.panels;

  // Each block of rows decodes B again, so rows are cut only to fit, or to occupy every worker.
  const std::int64_t row_blocks =
      std::max(ceil_div(rows, loop.block_rows), ceil_div(workers, strips));
  const std::int64_t block_rows = round_up(ceil_div(rows, row_blocks), loop.tile_rows);
  const std::int64_t narrow_blocks = strips * ceil_div(rows, block_rows);

  const std::int64_t row_bytes =
      ceil_div(layout.padded_cols(), loop.max_slab_cols) * loop.row_bytes;
  const std::int64_t block_products =
      layout.tile.rows * layout.padded_cols() * (block_rows + kRowsPerRead);
  return {static_cast<int>(block_rows), static_cast<int>(std::min(workers, narrow_blocks)),
          block_rows * row_bytes <= kResidentBytes,
          static_cast<int>(ceil_div(kProductsPerClaim, block_products))};
}

}  // namespace nybble::cpu
