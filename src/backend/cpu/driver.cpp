// The outer loops and the threads, for every instruction set and arithmetic.

#include "backend/cpu/driver.hpp"

#include <algorithm>
#include <atomic>

#include "backend/cpu/choice.hpp"
#include "support/arithmetic.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

/// How a loop divides its scratch memory: prepared rows, then each worker's sums.
struct ScratchLayout {
  std::int64_t slabs;
  std::int64_t pass_rows;  ///< A is prepared and multiplied in passes, to bound the memory.
  std::int64_t slab_pitch;
  std::int64_t strip_floats;
  std::int64_t worker_bytes;

  ScratchLayout(const Loop& loop, int lanes, const MatrixSpec& spec, std::int64_t rows)
      : slabs(ceil_div(spec.stored_cols(), loop.slab_cols)) {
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
        blocks_across_(ceil_div(strips_, blocking_.strips)),
        blocks_(blocks_across_ * ceil_div(rows.size(), blocking_.rows)),
        next_block_(blocking_.workers) {}

  void run(const Context& context) {
    parallel_rows(context, rows_.size(), problem_.a.cols, [this](std::int64_t i) { prepare(i); });
    run_workers(context, blocking_.workers, [this](int worker) {
      auto* sums = reinterpret_cast<float*>(scratch_ + layout_.sums_at(worker));
      for (std::int64_t block = worker; block < blocks_;) block = compute(block, sums);
    });
  }

 private:
  void prepare(std::int64_t row) const {
    const MatrixView a = problem_.a;
    const std::int64_t start = (rows_.begin + row) * a.stride * size_of(a.dtype);
    loop_.prepare(weights_, {static_cast<const std::byte*>(a.data) + start, a.dtype, 1, a.cols},
                  scratch_ + (row * loop_.row_bytes), layout_.slab_pitch);
  }

  [[nodiscard]] Range strips_of(std::int64_t block) const {
    return piece(block % blocks_across_, blocking_.strips, strips_);
  }

  /// Computes a block of D, and returns the next that this worker has claimed.
  std::int64_t compute(std::int64_t block, float* sums) {
    const Range rows = piece(block / blocks_across_, blocking_.rows, rows_.size());
    const Range strips = strips_of(block);
    const auto sums_of = [&](std::int64_t strip) {
      return sums + ((strip - strips.begin) * layout_.strip_floats);
    };
    for (auto strip = strips.begin; strip < strips.end; ++strip) {
      std::fill_n(sums_of(strip), rows.size() * strip_cols_, 0.0F);
    }

    std::int64_t next_block = 0;
    for (std::int64_t index = 0; index < layout_.slabs; ++index) {
      const std::byte* prepared =
          scratch_ + (index * layout_.slab_pitch) + (rows.begin * loop_.row_bytes);
      for (auto strip = strips.begin; strip < strips.end; ++strip) {
        Place next = {strip + 1, index};
        if (next.strip == strips.end) next = {strips.begin, index + 1};
        if (next.slab == layout_.slabs) {
          // Claimed one slab early, so that the stream of weights never pauses.
          next_block = next_block_.fetch_add(1, std::memory_order_relaxed);
          next = {strips_of(next_block).begin, 0};
        }
        loop_.multiply(weights_, slab_at({strip, index}, next),
                       {prepared, sums_of(strip), rows.size()});
      }
    }

    for (int row = 0; row < rows.size(); ++row) {
      for (auto strip = strips.begin; strip < strips.end; ++strip) {
        finish_(problem_, weights_, sums_of(strip) + (row * strip_cols_),
                rows_.begin + rows.begin + row, strip);
      }
    }
    return next_block;
  }

  struct Place {
    std::int64_t strip;
    std::int64_t slab;
  };

  [[nodiscard]] Slab slab_at(Place place, Place next) const {
    const PackedLayout& packed = weights_.layout;
    const Range cols = piece(place.slab, loop_.slab_cols, packed.padded_cols());
    const std::int64_t next_col = next.slab * loop_.slab_cols;
    const std::int64_t panels_ahead = (next.strip - place.strip) * kStripPanels;

    Slab slab;
    slab.first_group = cols.begin / packed.group_cols;
    slab.first_group_cols = packed.group_cols - (cols.begin % packed.group_cols);
    slab.chunks = cols.size() / kChunkCols;
    slab.steps = ceil_div(cols.size(), weights_.step_cols);
    slab.codes_ahead =
        ((panels_ahead * packed.tiles) + ((next_col - cols.begin) / kRunSlots)) * packed.tile_bytes;
    slab.records_ahead = (panels_ahead * packed.panel_record_bytes) +
                         packed.record.record_at(next_col / packed.group_cols);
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
  std::int64_t blocks_across_;
  std::int64_t blocks_;
  alignas(kCacheLine) std::atomic<std::int64_t> next_block_;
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
  const Weights weights(*problem.b, floats.lanes);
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
