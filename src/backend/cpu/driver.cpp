#include "backend/cpu/driver.hpp"

#include <algorithm>
#include <cmath>

#include "backend/cpu/scaled.hpp"
#include "backend/problem.hpp"
#include "support/arithmetic.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

/// A is prepared and multiplied in passes of about this size, to bound the memory.
constexpr std::int64_t kPassBytes = 16 << 20;
/// Passes that wait together stay in cache, and larger ones gain nothing by it.
constexpr std::int64_t kSharedBytes = 1 << 20;

std::int64_t pass_rows(const Loop& loop, std::int64_t row_bytes, std::int64_t rows) {
  constexpr std::int64_t kMaxPassRows = 1 << 16;
  const std::int64_t fitting = std::min(kPassBytes / row_bytes, kMaxPassRows);
  return std::min(round_up(rows, loop.tile_rows), round_up(fitting + 1, loop.block_rows));
}

double factor_of(const std::optional<ScaledView>& matrix) {
  if (!matrix) return 1;
  const double global = matrix->global.read();
  return matrix->global.divides ? 1 / global : global;
}

}  // namespace

Room Room::of(const Path& path, const Problem& kind, const MatrixSpec& b, std::int64_t rows) {
  const int lanes = path.floats->lanes;
  Room room;
  if (kind.scaled_b) room.packed = PackedLayout(b, CpuTileMap(lanes, b.format.bits).shape()).size;
  const auto make_room = [&](const Loop& loop) {
    const std::int64_t row_bytes = Pass::row_bytes(loop, kind, b);
    room.passes = std::max(room.passes, pass_rows(loop, row_bytes, rows) * row_bytes);
    room.worker = std::max(room.worker, Pass::worker_bytes(loop, lanes, kind, b, rows));
  };
  for (const Loops* loops : {&path.floats->loops, path.int8}) {
    if (loops == nullptr) continue;
    make_room(loops->few_rows);
    make_room(loops->many_rows);
  }
  for (const Loop* loop : {path.bf16, path.table_bf16, path.long_steps}) {
    if (loop != nullptr) make_room(*loop);
  }
  return room;
}

Room Room::with(const Room& other) const {
  return {std::max(packed, other.packed),
          std::max({passes, other.passes, std::min(passes + other.passes, kSharedBytes)}),
          std::max(worker, other.worker)};
}

Room Room::times(std::int64_t count) const {
  const std::int64_t together = std::min(passes, kSharedBytes) * count;
  return {packed, std::max(passes, std::min(together, kSharedBytes)), worker};
}

void Driver::add(Problem problem, Gather gather) {
  if (problem.m() == 0) return;
  const Loop& loop = *choose_loop(path_, problem, options_).loop;
  problem.epilogue.alpha = static_cast<float>(problem.epilogue.alpha * factor_of(problem.scaled_a) *
                                              factor_of(problem.scaled_b));
  if (problem.scaled_d) clear_swizzle_padding(*problem.scaled_d);
  if (!problem.scaled_b) {
    add_passes(loop, problem, gather);
    return;
  }
  const ScaledView& b = *problem.scaled_b;
  pack_scaled(b, orders_[b.format.bits], scratch_, options_.context);
  const PackedMatrix packed(spec_of(b), {}, {scratch_, static_cast<std::size_t>(room_.packed)});
  problem.b = &packed;
  add_passes(loop, problem, gather);
  flush();  // The next problem's B takes this one's place.
}

void Driver::add_passes(const Loop& loop, const Problem& problem, Gather gather) {
  std::int64_t rows = problem.m();
  if (problem.device_rows != nullptr) rows = std::min<std::int64_t>(rows, *problem.device_rows);
  const std::int64_t row_bytes = Pass::row_bytes(loop, problem, problem.b->spec());
  const std::int64_t most_rows = std::min(
      pass_rows(loop, row_bytes, rows), room_.passes / row_bytes / loop.tile_rows * loop.tile_rows);
  for (std::int64_t first = 0; first < rows; first += most_rows) {
    const Pass::Range range = {first, std::min(first + most_rows, rows)};
    const std::int64_t bytes = round_up(range.size(), loop.tile_rows) * row_bytes;
    if (pending_ == passes_.size() || used_bytes_ + bytes > std::min(room_.passes, kSharedBytes))
      flush();
    passes_[pending_++].emplace(*path_.floats, loop, problem, gather, range,
                                scratch_ + room_.packed + used_bytes_, threads_);
    used_bytes_ += bytes;
  }
}

template <class Phase>
void Driver::run(double workers, const Phase& phase) {
  const auto count = static_cast<int>(std::min<double>(std::ceil(workers), threads_));
  run_workers(options_.context, count, [&](int worker) {
    auto* own = reinterpret_cast<float*>(scratch_ + room_.bytes(worker));
    for (std::optional<Pass>& pass : std::span(passes_.data(), pending_)) {
      if (pass) phase(*pass, own);
    }
  });
}

void Driver::flush() {
  Pass::Workers workers;
  for (const std::optional<Pass>& pass : std::span(passes_.data(), pending_)) {
    const Pass::Workers own = pass ? pass->workers() : Pass::Workers{};
    workers = {workers.prepare + own.prepare, workers.multiply + own.multiply,
               workers.quantize + own.quantize};
  }
  run(workers.prepare, [](Pass& pass, float* own) { pass.prepare(own); });
  run(workers.multiply, [](Pass& pass, float* own) { pass.multiply(own); });
  run(workers.quantize, [](Pass& pass, float* /*own*/) { pass.quantize(); });
  pending_ = 0;
  used_bytes_ = 0;
}

Room room_for(const Path& path, std::span<const Problem> problems) {
  Room room;
  for (const Problem& problem : problems)
    room = room.with(Room::of(path, problem, spec_of_b(problem), problem.m()));
  return room;
}

void add_all(Driver& driver, std::span<const Problem> problems) {
  for (const Problem& problem : problems) driver.add(problem);
}

}  // namespace nybble::cpu
