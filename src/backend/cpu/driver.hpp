#pragma once

// Cuts problems into passes, finds them memory, and sets the threads on them.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "backend/cpu/pass.hpp"
#include "backend/cpu/paths.hpp"

namespace nybble::cpu {

/// The scratch memory of a call, in bytes. It serves any loop of the path, and any smaller problem.
struct Room {
  std::int64_t packed = 0;  ///< For a B that arrives unpacked.
  std::int64_t passes = 0;
  std::int64_t worker = 0;

  /// For a problem of that kind with these sizes.
  static Room of(const Path& path, const Problem& kind, const MatrixSpec& b, std::int64_t rows);
  /// Enough for both, and for small ones to run together.
  [[nodiscard]] Room with(const Room& other) const;
  [[nodiscard]] Room times(std::int64_t count) const;

  [[nodiscard]] std::size_t bytes(int threads) const {
    return packed + passes + (threads * worker);
  }
};

/// The orders of 4-, 6- and 8-bit codes, made ahead so that packing in a call allocates nothing.
class ScaledOrders {
 public:
  explicit ScaledOrders(int lanes)
      : orders_{TileOrder(CpuTileMap(lanes, 4)), TileOrder(CpuTileMap(lanes, 6)),
                TileOrder(CpuTileMap(lanes, 8))} {}
  const TileOrder& operator[](int bits) const { return orders_.at((bits / 2) - 2); }

 private:
  std::array<TileOrder, 3> orders_;
};

/// Passes that fit the room together share one waking of the threads, and a worker that finds no
/// more to do in one goes on to the next.
class Driver {
 public:
  /// `scratch` is aligned to a cache line.
  Driver(const Path& path, const ScaledOrders& orders, const Options& options, int threads,
         const Room& room, std::byte* scratch)
      : path_(path),
        orders_(orders),
        options_(options),
        threads_(threads),
        room_(room),
        scratch_(scratch) {}

  /// The problem's operands, but not its descriptors, must last until `flush`.
  void add(Problem problem, Gather gather = {});
  void flush();

 private:
  void add_passes(const Loop& loop, const Problem& problem, Gather gather);
  template <class Phase>
  void run(double workers, const Phase& phase);

  const Path& path_;
  const ScaledOrders& orders_;
  const Options& options_;
  int threads_;
  Room room_;
  std::byte* scratch_;
  std::int64_t used_bytes_ = 0;
  std::size_t pending_ = 0;
  std::array<std::optional<Pass>, 16> passes_;
};

Room room_for(const Path& path, std::span<const Problem> problems);
void add_all(Driver& driver, std::span<const Problem> problems);

}  // namespace nybble::cpu
