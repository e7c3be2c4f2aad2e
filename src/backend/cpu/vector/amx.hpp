#pragma once

// AMX's eight tile registers, each of 16 rows of 64 bytes. The intrinsics take a tile only as a
// literal, and GCC's do not tell it that they touch memory.

namespace nybble::cpu::NYBBLE_PATH {

inline constexpr int kTileRows = 16;

/// Sets the tiles up, as zeros, and then gives the thread its own configuration back: ggml, for
/// one, sets that only once.
class TileScope {
 public:
  TileScope() {
    asm volatile("sttilecfg %0" : "=m"(before_));
    configure(kConfig);
  }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
  ~TileScope() {
    if (before_.palette[0] != 0) {
      configure(before_);
    } else {
      asm volatile("tilerelease");
    }
  }

 private:
  struct Config {
    std::uint8_t palette[16];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  alignas(kCacheLine) static constexpr Config kConfig = {
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  static void configure(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }

  Config before_;
};

template <int kTile>
void load_tile(const void* from, std::size_t pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
}

/// Loads from L2 without displacing what is in L1.
template <int kTile>
void stream_tile(const void* from, std::size_t pitch) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
}

/// Stores the tile, and leaves it zero.
template <int kTile>
void take_tile(void* to, std::size_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch), "i"(kTile) : "memory");
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

// The type of a row of sums says what is multiplied: bf16 for floats, int8 for integers.
template <std::same_as<F32> Sum, int kSums, int kA, int kB>
void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kB), "i"(kA), "i"(kSums));
}
template <std::same_as<I32> Sum, int kSums, int kA, int kB>
void multiply_tiles() {
  asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kB), "i"(kA), "i"(kSums));
}

}  // namespace nybble::cpu::NYBBLE_PATH
