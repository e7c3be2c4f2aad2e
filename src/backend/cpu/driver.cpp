// The outer loops and the threads, for every instruction set and arithmetic.

#include "backend/cpu/driver.hpp"

#include <algorithm>
#include <atomic>

#include "backend/cpu/choice.hpp"
#include "support/arithmetic.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

/// The sums of this many strips, and one slab of the rows, stay in L2.
constexpr int kMaxBlockStrips = 4;

/// How a loop divides its scratch memory: prepared rows, then each worker's sums.
struct ScratchLayout {
  std::int64_t slabs;
  std::int64_t pass_rows;  ///< A is prepared and multiplied in passes, to bound the memory.
  std::int64_t slab_pitch;
  std::int64_t strip_floats;
  std::int64_t worker_bytes;

  ScratchLayout(const Loop& loop, int lanes, const MatrixSpec& spec, std::int64_t rows)
      : slabs(ceil_div(spec.stored_cols(), loop.max_slab_cols)) {
    constexpr std::int64_t kPassBytes = 16 << 20;
    constexpr std::int64_t kMaxPassRows = 1 << 16;
    const std::int64_t fitting = std::min(kPassBytes / (slabs * loop.row_bytes), kMaxPassRows);
    pass_rows = std::min(round_up(rows, loop.tile_rows), round_up(fitting + 1, loop.block_rows));
    slab_pitch = round_up(pass_rows * loop.row_bytes, kCacheLine);
    strip_floats = std::min<std::int64_t>(pass_rows, loop.block_rows) * kStripPanels * lanes;
    worker_bytes = kMaxBlockStrips * strip_floats * std::int64_t{sizeof(float)};
  }

  [[nodiscard]] std::int64_t sums_at(int worker) const {
    return (slabs * slab_pitch) + (worker * worker_bytes);
  }
};

struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] int size() const { return static_cast<int>(end - begin); }
};

/// Piece `index` of [0, total), cut into pieces of `size`.
Range piece(std::int64_t index, std::int64_t size, std::int64_t total) {
  return {index * size, std::min((index + 1) * size, total)};
}

struct Block {
  Range rows;
  Range strips;
};

/// The product of some rows of A with all of B.
class Pass {
 public:
  Pass(const FloatKernels& floats, const Loop& loop, const Problem& problem, const Weights& weights,
       const ScratchLayout& layout, std::byte* scratch, Range rows, int threads)
      : finish_(floats.finish),
        loop_(loop),
        problem_(problem),
        weights_(weights),
        layout_(layout),
        scratch_(scratch),
        rows_(rows),
        strip_cols_(kStripPanels * floats.lanes),
        strips_(ceil_div(weights.layout.panels, kStripPanels)),
        blocking_(choose_blocking(loop, weights.layout, rows.size(), threads)),
        units_(strips_ * ceil_div(rows.size(), blocking_.rows)) {}

  void run(const Context& context) {
    constexpr std::int64_t kActivationsPerPiece = 1 << 14;
    parallel_for(context, rows_.size(), ceil_div(kActivationsPerPiece, problem_.a.cols),
                 [this](std::int64_t begin, std::int64_t end) {
                   for (auto row = begin; row < end; ++row) prepare(row);
                 });
    clear_padding_rows();
    run_workers(context, blocking_.workers, [this](int worker) {
      auto* sums = reinterpret_cast<float*>(scratch_ + layout_.sums_at(worker));
      for (Block block = claim(); block.strips.size() != 0;) block = compute(block, sums);
    });
  }

 private:
  [[nodiscard]] std::byte* prepared_at(std::int64_t slab, std::int64_t row) const {
    return scratch_ + (slab * layout_.slab_pitch) + (row * loop_.row_bytes);
  }

  void prepare(std::int64_t row) const {
    const MatrixView a = problem_.a;
    const std::int64_t start = (rows_.begin + row) * a.stride * size_of(a.dtype);
    loop_.prepare(weights_, {static_cast<const std::byte*>(a.data) + start, a.dtype, 1, a.cols},
                  prepared_at(0, row), layout_.slab_pitch);
  }

  /// Their sums are never read, but stray subnormals in them would cost time.
  void clear_padding_rows() const {
    const int padding = round_up(rows_.size(), loop_.tile_rows) - rows_.size();
    for (std::int64_t slab = 0; padding != 0 && slab < layout_.slabs; ++slab) {
      std::fill_n(prepared_at(slab, rows_.size()), padding * loop_.row_bytes, std::byte{0});
    }
  }

  /// Blocks narrow as the work runs out, so that workers end together even if one core is slow.
  /// When none is left, the result has no strips.
  Block claim() {
    const std::int64_t widest = blocking_.rows_stay_cached ? 1 : kMaxBlockStrips;
    std::int64_t first = claimed_.load(std::memory_order_relaxed);
    std::int64_t width = 0;
    do {
      if (first == units_) return {};
      const std::int64_t share = ceil_div(units_ - first, blocking_.workers + 1);
      width = std::min({share, widest, strips_ - (first % strips_)});
    } while (!claimed_.compare_exchange_weak(first, first + width, std::memory_order_relaxed));
    return {piece(first / strips_, blocking_.rows, rows_.size()),
            {first % strips_, (first % strips_) + width}};
  }

  /// Computes a block of D, and returns the next that this worker has claimed.
  Block compute(Block block, float* sums) {
    const Range rows = block.rows;
    const Range strips = block.strips;
    const auto sums_of = [&](std::int64_t strip) {
      return sums + ((strip - strips.begin) * layout_.strip_floats);
    };
    for (auto strip = strips.begin; strip < strips.end; ++strip) {
      std::fill_n(sums_of(strip), round_up(rows.size(), loop_.tile_rows) * strip_cols_, 0.0F);
    }

    // Each strip prefetches its share of the rows' next slab.
    const std::size_t share =
        blocking_.rows_stay_cached ? 0 : rows.size() * loop_.row_bytes / strips.size();

    Block next_block = {};
    for (std::int64_t index = 0; index < layout_.slabs; ++index) {
      const std::byte* next_rows =
          prepared_at(index + 1 < layout_.slabs ? index + 1 : 0, rows.begin);
      for (auto strip = strips.begin; strip < strips.end; ++strip) {
        Place next = {strip + 1, index};
        if (next.strip == strips.end) next = {strips.begin, index + 1};
        if (next.slab == layout_.slabs) {
          // Claimed one slab early, so that the stream of weights never pauses. But the last few
          // blocks are left to whoever is free first.
          if (units_ - claimed_.load(std::memory_order_relaxed) >= blocking_.workers)
            next_block = claim();
          next = {next_block.strips.begin, 0};
        }
        loop_.multiply(
            weights_, slab_at({strip, index}, next),
            {prepared_at(index, rows.begin), sums_of(strip), rows.size(), {next_rows, share}});
        next_rows += share;
      }
    }

    for (int row = 0; row < rows.size(); ++row) {
      for (auto strip = strips.begin; strip < strips.end; ++strip) {
        finish_(problem_, weights_, sums_of(strip) + (row * strip_cols_),
                rows_.begin + rows.begin + row, strip);
      }
    }
    return next_block.strips.size() != 0 ? next_block : claim();
  }

  struct Place {
    std::int64_t strip;
    std::int64_t slab;
  };

  [[nodiscard]] Slab slab_at(Place place, Place next) const {
    const PackedLayout& packed = weights_.layout;
    const Range cols = piece(place.slab, weights_.slab_cols, packed.padded_cols());
    const Range next_cols = piece(next.slab, weights_.slab_cols, packed.padded_cols());
    const std::int64_t panels_ahead = (next.strip - place.strip) * kStripPanels;

    Slab slab;
    slab.first_group = cols.begin / packed.group_cols;
    slab.first_group_cols = packed.group_cols - (cols.begin % packed.group_cols);
    slab.chunks = cols.size() / kChunkCols;
    slab.steps = ceil_div(cols.size(), weights_.step_cols);
    slab.chunks_ahead = next_cols.size() / kChunkCols;
    slab.codes_ahead =
        ((panels_ahead * packed.tiles) + ((next_cols.begin - cols.begin) / kRunSlots)) *
        packed.tile_bytes;
    slab.records_ahead = (panels_ahead * packed.panel_record_bytes) +
                         packed.record.record_at(next_cols.begin / packed.group_cols);
    for (int p = 0; p < kStripPanels; ++p) {
      const std::int64_t panel = std::min((place.strip * kStripPanels) + p, packed.panels - 1);
      slab.panels[p] = panel;
      slab.codes[p] = weights_.data + packed.tile_at(panel, cols.begin / kRunSlots);
      slab.records[p] = weights_.data + packed.records_at(panel);
    }
    return slab;
  }

  Finish finish_;
  const Loop& loop_;
  const Problem& problem_;
  const Weights& weights_;
  const ScratchLayout& layout_;
  std::byte* scratch_;
  Range rows_;
  int strip_cols_;
  std::int64_t strips_;
  Blocking blocking_;
  std::int64_t units_;  ///< Strips times blocks of rows.
  alignas(kCacheLine) std::atomic<std::int64_t> claimed_ = 0;
};

}  // namespace

std::size_t scratch_size(const Path& path, const Problem& problem, int threads) {
  std::int64_t size = 0;
  const auto make_room = [&](const Loop& loop) {
    const ScratchLayout layout(loop, path.floats->lanes, problem.b->spec(), problem.a.rows);
    size = std::max(size, layout.sums_at(threads));
  };
  for (const Loops* loops : {&path.floats->loops, path.int8}) {
    if (loops == nullptr) continue;
    make_room(loops->few_rows);
    make_room(loops->many_rows);
  }
  if (path.bf16 != nullptr) make_room(*path.bf16);
  return size;
}

void multiply(const Path& path, const Loop& loop, const Problem& problem, const Context& context,
              int threads, std::byte* scratch) {
  const FloatKernels& floats = *path.floats;
  const Weights weights(*problem.b, floats.lanes, loop.max_slab_cols);
  const ScratchLayout layout(loop, floats.lanes, problem.b->spec(), problem.a.rows);
  std::int64_t rows = problem.a.rows;
  if (problem.device_rows != nullptr) rows = std::min<std::int64_t>(rows, *problem.device_rows);
  for (std::int64_t pass = 0; pass * layout.pass_rows < rows; ++pass) {
    Pass(floats, loop, problem, weights, layout, scratch, piece(pass, layout.pass_rows, rows),
         threads)
        .run(context);
  }
}

}  // namespace nybble::cpu
