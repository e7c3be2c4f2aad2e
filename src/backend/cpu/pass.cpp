#include "backend/cpu/pass.hpp"

#include <algorithm>

#include "backend/cpu/scaled.hpp"
#include "support/arithmetic.hpp"

namespace nybble::cpu {
namespace {

/// The sums of this many strips, and one slab of the rows, stay in L2.
constexpr int kMaxBlockStrips = 4;
/// What is worth a thread's while, where it works on rows.
constexpr std::int64_t kElementsPerPiece = 1 << 14;

/// Piece `index` of [0, total), cut into pieces of `size`.
Pass::Range piece(std::int64_t index, std::int64_t size, std::int64_t total) {
  return {index * size, std::min((index + 1) * size, total)};
}

std::int64_t floats_in_lines(std::int64_t count) {
  return round_up(count * std::int64_t{sizeof(float)}, kCacheLine);
}

/// Calls `body(row)` for those rows that this worker claims from `next`.
template <class Body>
void claim_rows(std::atomic<std::int64_t>& next, std::int64_t rows, std::int64_t cols,
                const Body& body) {
  const std::int64_t grain = ceil_div(kElementsPerPiece, cols);
  for (auto first = next.fetch_add(grain); first < rows; first = next.fetch_add(grain)) {
    for (auto row = first; row < std::min(first + grain, rows); ++row) body(row);
  }
}

}  // namespace

std::int64_t Pass::row_bytes(const Loop& loop, const Problem& problem, const MatrixSpec& b) {
  return (ceil_div(b.stored_cols(), loop.max_slab_cols) * loop.row_bytes) +
         (problem.scaled_d ? floats_in_lines(b.rows) : 0);
}

std::int64_t Pass::worker_bytes(const Loop& loop, int lanes, const Problem& problem,
                                const MatrixSpec& b, std::int64_t rows) {
  const auto block_rows =
      round_up<std::int64_t>(std::min<std::int64_t>(rows, loop.block_rows), loop.tile_rows);
  const std::int64_t sums = kMaxBlockStrips * block_rows * kStripPanels * lanes;
  return floats_in_lines(std::max(sums, problem.scaled_a || problem.norm ? b.cols : 0));
}

Pass::Pass(const FloatKernels& floats, const Loop& loop, const Problem& problem, Gather gather,
           Range rows, std::byte* memory, int threads)
    : floats_(floats),
      loop_(loop),
      problem_(problem),
      gather_(gather),
      weights_(*problem.b, floats.lanes, loop.max_slab_cols),
      memory_(memory),
      first_row_(rows.begin),
      rows_(rows.size()),
      slabs_(ceil_div(weights_.layout.spec.stored_cols(), loop.max_slab_cols)),
      slab_pitch_(round_up(rows_, loop.tile_rows) * loop.row_bytes),
      strip_cols_(kStripPanels * floats.lanes),
      strips_(weights_.layout.panels),
      blocking_(choose_blocking(loop, weights_.layout, rows_, threads)),
      units_(strips_ * ceil_div(rows_, blocking_.rows)),
      first_cols_(columns_of(0)) {
  weights_.a_fits_bytes = a_fits_bytes(problem, weights_.layout.spec);
  problem_.b = nullptr;  // It need not outlive this constructor.
  if (problem.epilogue.beta != 0)
    problem_.epilogue.c = rows_of(problem.epilogue.c, first_row_, rows_);
  problem_.d = problem.scaled_d ? MutableMatrixView{prepared_at(slabs_, 0), DType::f32, rows_,
                                                    problem.scaled_d->cols}
                                : rows_of(problem.d, first_row_, rows_);

  // The sums of the rows that fill the last tile are never read, but stray subnormals in them would
  // cost time.
  const std::int64_t padding = slab_pitch_ - (rows_ * loop.row_bytes);
  for (std::int64_t slab = 0; padding != 0 && slab < slabs_; ++slab)
    std::fill_n(prepared_at(slab, rows_), padding, std::byte{0});
}

Pass::Workers Pass::workers() const {
  const auto pieces = [this](std::int64_t cols) {
    return static_cast<double>(rows_) / static_cast<double>(ceil_div(kElementsPerPiece, cols));
  };
  return {pieces(weights_.layout.spec.cols), static_cast<double>(blocking_.workers),
          problem_.scaled_d ? pieces(problem_.d.cols) : 0};
}

void Pass::prepare(float* own) {
  const std::int64_t cols = weights_.layout.spec.cols;
  claim_rows(next_to_prepare_, rows_, cols, [&](std::int64_t row) {
    std::int64_t source = first_row_ + row;
    if (gather_.slots != nullptr) source = gather_.slots[source] / gather_.top_k;
    MatrixView floats = {own, DType::f32, 1, cols};
    if (problem_.scaled_a) {
      decode_row(*problem_.scaled_a, source, own);
    } else if (problem_.norm) {
      floats_.rows.normalize(rows_of(problem_.a, source), *problem_.norm, own);
    } else {
      floats = rows_of(problem_.a, source);
    }
    loop_.prepare(weights_, floats, prepared_at(0, row), slab_pitch_);
  });
}

void Pass::multiply(float* own) {
  Range share = {};
  for (Block block = claim(share); block.strips.size() != 0;) block = compute(block, share, own);
}

void Pass::quantize() {
  if (!problem_.scaled_d) return;
  const MutableScaledView& to = *problem_.scaled_d;
  const BlockQuantizer quantizer(to.format, ScaleRule::cutlass, to.global.divides);
  claim_rows(next_to_quantize_, rows_, to.cols, [&](std::int64_t row) {
    floats_.rows.quantize(rows_of(problem_.d, row), quantizer, to, first_row_ + row);
  });
}

std::byte* Pass::prepared_at(std::int64_t slab, std::int64_t row) const {
  return memory_ + (slab * slab_pitch_) + (row * loop_.row_bytes);
}

/// Shares shrink as the work runs out, so that workers end together even if one core is slow.
Pass::Range Pass::claim_share() {
  const std::int64_t parts =
      blocking_.rows_stay_cached ? 2 * blocking_.workers : blocking_.workers + 1;
  std::int64_t first = claimed_.load(std::memory_order_relaxed);
  std::int64_t size = 0;
  do {
    if (first == units_) return {};
    const std::int64_t most =
        blocking_.rows_stay_cached
            ? blocking_.most_claimed
            : std::min<std::int64_t>(kMaxBlockStrips, strips_ - (first % strips_));
    size = std::min(ceil_div(units_ - first, parts), most);
  } while (!claimed_.compare_exchange_weak(first, first + size, std::memory_order_relaxed));
  return {first, first + size};
}

/// Takes a block off the worker's share, or off a new one. When none is left, it has no strips.
Pass::Block Pass::claim(Range& share) {
  if (share.size() == 0) share = claim_share();
  const std::int64_t first = share.begin;
  const std::int64_t width = blocking_.rows_stay_cached ? std::min(share.size(), 1) : share.size();
  share.begin += width;
  return {piece(first / strips_, blocking_.rows, rows_),
          {first % strips_, (first % strips_) + width}};
}

/// Claims one slab ahead, so that the stream of weights never pauses. But the last few blocks are
/// left to whoever is free first.
Pass::Block Pass::claim_early(Range& share) {
  const bool plenty =
      share.size() != 0 || units_ - claimed_.load(std::memory_order_relaxed) >= blocking_.workers;
  return plenty ? claim(share) : Block{};
}

/// Computes a block of D, and returns the next that this worker has claimed.
Pass::Block Pass::compute(Block block, Range& claimed, float* sums) {
  const Range rows = block.rows;
  const Range strips = block.strips;
  const std::int64_t strip_floats = std::int64_t{blocking_.rows} * strip_cols_;
  const auto sums_of = [&](std::int64_t strip) {
    return sums + ((strip - strips.begin) * strip_floats);
  };
  for (auto strip = strips.begin; strip < strips.end; ++strip) {
    std::fill_n(sums_of(strip), round_up(rows.size(), loop_.tile_rows) * strip_cols_, 0.0F);
  }

  // Each strip prefetches its share of the rows' next slab.
  const std::size_t share =
      blocking_.rows_stay_cached ? 0 : rows.size() * loop_.row_bytes / strips.size();

  Block next_block = {};
  Columns cols = first_cols_;
  for (std::int64_t index = 0; index < slabs_; ++index) {
    const bool last = index + 1 == slabs_;
    Columns next_cols = last ? first_cols_ : columns_of(index + 1);
    const std::byte* next_rows = prepared_at(last ? 0 : index + 1, rows.begin);
    for (auto strip = strips.begin; strip < strips.end; ++strip) {
      const bool wraps = strip + 1 == strips.end;
      std::int64_t next_strip = wraps ? strips.begin : strip + 1;
      if (wraps && last) {
        next_block = claim_early(claimed);
        next_strip = next_block.strips.begin;
        if (next_block.strips.size() == 0) next_cols = {};  // Nothing to prefetch.
      }
      loop_.multiply(
          weights_, slab_at(strip, cols, next_strip, wraps ? next_cols : cols),
          {prepared_at(index, rows.begin), sums_of(strip), rows.size(), {next_rows, share}});
      next_rows += share;
    }
    cols = next_cols;
  }

  for (auto strip = strips.begin; strip < strips.end; ++strip)
    floats_.finish(problem_, weights_, sums_of(strip), rows.begin, rows.size(), strip);
  return next_block.strips.size() != 0 ? next_block : claim(claimed);
}

Pass::Columns Pass::columns_of(std::int64_t slab) const {
  const PackedLayout& packed = weights_.layout;
  const Range cols = piece(slab, weights_.slab_cols, packed.padded_cols());
  const RecordShape& record = packed.record;
  const std::int64_t group = cols.begin / packed.group_cols;
  const std::int64_t last_group = (cols.end - 1) / packed.group_cols;
  return {
      {cols.begin / kRunSlots * packed.tile_bytes, cols.end / kRunSlots * packed.tile_bytes},
      {record.record_at(group) - record.header_bytes, record.record_at(last_group) + record.bytes},
      group,
      packed.group_cols - (cols.begin % packed.group_cols),
      static_cast<unsigned>(cols.size() / kChunkCols),
      static_cast<unsigned>(ceil_div(cols.size(), weights_.step_cols))};
}

Slab Pass::slab_at(std::int64_t strip, const Columns& cols, std::int64_t next_strip,
                   const Columns& next) const {
  const PackedLayout& packed = weights_.layout;
  const auto bytes = [this](std::int64_t start, Range range) {
    return std::span(weights_.data + start + range.begin, range.size());
  };
  return {strip,
          weights_.data + packed.tile_at(strip, 0) + cols.codes.begin,
          weights_.data + packed.records_at(strip),
          cols.group,
          cols.group_cols,
          cols.chunks,
          cols.steps,
          bytes(packed.tile_at(next_strip, 0), next.codes),
          bytes(packed.records_at(next_strip), next.records)};
}

}  // namespace nybble::cpu
