#include "timing/cpu_ceilings.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#include "timing/stopwatch.hpp"

namespace nybble::cli {
namespace {

constexpr std::int64_t kProbeBytes = std::int64_t{384} << 20;
constexpr std::int64_t kPieceBytes = std::int64_t{2} << 20;
constexpr std::int64_t kPieces = kProbeBytes / kPieceBytes;
constexpr std::int64_t kLineBytes = 64;

/// Calls `body(piece)` on nybble's threads, which take pieces as they finish. Returns the
/// microseconds until the last piece was done: on a busy machine, joining threads can take longer.
template <class Body>
double run_pieces(std::int64_t pieces, const Body& body) {
  const Stopwatch watch;
  std::atomic<std::int64_t> left = pieces;
  double time = 0;
#pragma omp parallel for num_threads(num_threads()) schedule(dynamic)
  for (std::int64_t piece = 0; piece < pieces; ++piece) {
    body(piece);
    if (--left == 0) time = watch.microseconds();
  }
  return time;
}

/// One load brings in a whole cache line, so no vector instruction could read faster.
void touch_lines(const char* piece, ReadPattern pattern) {
  const std::int64_t length = kPieceBytes / pattern.streams;
  const std::int64_t ahead = pattern.lead != 0 ? pattern.lead / pattern.streams : length;
  for (std::int64_t at = 0; at < length; at += kLineBytes) {
    for (int stream = 0; stream < pattern.streams; ++stream) {
      const char* line = piece + stream * length + at;
      if (at + ahead < length)
        pattern.into_l1 ? __builtin_prefetch(line + ahead) : __builtin_prefetch(line + ahead, 0, 2);
      [[maybe_unused]] const char value = *static_cast<const volatile char*>(line);
    }
  }
}

/// Independent multiply-adds on registers alone.
struct PeakLoop {
  std::string_view paths;  ///< Those that have its instructions, each between spaces.
  Arithmetic arithmetic;
  int multiply_adds;  ///< In one step.
  void (*run)(std::int64_t steps);
};

template <class T>
constexpr int kPortableLanes = 192 / sizeof(T);  // Twelve 128-bit registers.

/// As fast as the compiler makes it for the baseline instruction set.
template <class T>
void portable_loop(std::int64_t steps) {
  volatile T opaque = 1;
  const T factor = opaque;
  std::array<T, kPortableLanes<T>> sums{};
  for (T& sum : sums) sum = opaque;
  for (; steps > 0; --steps) {
    for (T& sum : sums) sum = static_cast<T>(sum * factor + factor);
  }
  for (const T sum : sums) opaque = sum;
}

// The other loops are assembly, which no compiler can fold and which needs no flags to build.
// A step repeats `body` with \r taking the number of each accumulator.
// clang-format off
#ifdef __x86_64__

#define NYBBLE_LOOP(accumulators, body) [](std::int64_t steps) {                                  \
    asm volatile("vzeroall\n 1:\n .irp r," accumulators "\n" body "\n .endr\n"                    \
                 "dec %0\n jnz 1b\n vzeroupper"                                                   \
                 : "+r"(steps) :: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", \
                   "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");         \
  }
#define NYBBLE_VECTOR_LOOP(body) NYBBLE_LOOP("0,1,2,3,4,5,6,7,8,9,10,11,12,13", body)
#define NYBBLE_TILE_LOOP(instruction) [](std::int64_t count) {                               \
    with_tiles(count, NYBBLE_LOOP("0,1,2,3,4,5", instruction " %%tmm6, %%tmm7, %%tmm\\r"));  \
  }

/// Runs `loop` with eight tiles of 16 rows by 64 bytes. nybble has asked the system for AMX.
void with_tiles(std::int64_t steps, void (*loop)(std::int64_t)) {
  struct {
    std::array<std::uint8_t, 16> palette{1};
    std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  } config;
  asm volatile("ldtilecfg %0" :: "m"(config));
  loop(steps);
  asm volatile("tilerelease");
}

std::vector<PeakLoop> vector_loops() {
  using enum Arithmetic;
  return {
      {" amx ", int8, 6 * 16 * 16 * 64, NYBBLE_TILE_LOOP("tdpbusd")},
      {" amx ", bf16, 6 * 16 * 16 * 32, NYBBLE_TILE_LOOP("tdpbf16ps")},
      {" avx512bf16 ", bf16, 14 * 32, NYBBLE_VECTOR_LOOP("vdpbf16ps %%zmm14, %%zmm15, %%zmm\\r")},
      {" avx512 avx512bf16 ", int8, 14 * 64,
       NYBBLE_VECTOR_LOOP("vpdpbusd %%zmm14, %%zmm15, %%zmm\\r")},
      {" avx512 avx512bf16 amx ", f32, 14 * 16,
       NYBBLE_VECTOR_LOOP("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\r")},
      {" avxvnni ", int8, 14 * 32,
       NYBBLE_VECTOR_LOOP("%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\r")},
      // Products with narrow codes can be summed in 16 bits for a while, so widening is left out.
      {" avx2 ", int8, 14 * 32, NYBBLE_VECTOR_LOOP("vpmaddubsw %%ymm15, %%ymm15, %%ymm14\n"
                                                   "vpaddw %%ymm14, %%ymm\\r, %%ymm\\r")},
      {" avx2 avxvnni ", f32, 14 * 8, NYBBLE_VECTOR_LOOP("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\r")},
  };
}

#elif defined(__aarch64__)

#define NYBBLE_ACCUMULATORS "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define NYBBLE_VECTOR_LOOP(architecture, body) [](std::int64_t steps) {                           \
    asm volatile(".arch " architecture "\n"                                                       \
                 ".irp r,0," NYBBLE_ACCUMULATORS "\n movi v\\r\\().16b, #0\n .endr\n"             \
                 "1:\n .irp r," NYBBLE_ACCUMULATORS "\n" body "\n .endr\n"                        \
                 "subs %0, %0, #1\n b.ne 1b"                                                      \
                 : "+r"(steps) :: "cc", "v0", "v16", "v17", "v18", "v19", "v20", "v21", "v22",    \
                   "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31");                \
  }

std::vector<PeakLoop> vector_loops() {
  using enum Arithmetic;
  return {
      {" i8mm ", int8, 16 * 32,
       NYBBLE_VECTOR_LOOP("armv8.2-a+i8mm", "smmla v\\r\\().4s, v0.16b, v0.16b")},
      {" dotprod i8mm ", int8, 16 * 16,
       NYBBLE_VECTOR_LOOP("armv8.2-a+dotprod", "sdot v\\r\\().4s, v0.16b, v0.16b")},
      {" neon ", int8, 16 * 8, NYBBLE_VECTOR_LOOP("armv8-a", "smlal v\\r\\().8h, v0.8b, v0.8b")},
      {" neon dotprod i8mm ", f32, 16 * 4,
       NYBBLE_VECTOR_LOOP("armv8-a", "fmla v\\r\\().4s, v0.4s, v0.4s")},
  };
}

#else

std::vector<PeakLoop> vector_loops() { return {}; }

#endif
// clang-format on

double operations_per_microsecond(const PeakLoop& loop) {
  constexpr std::int64_t kSteps = 4096;
  const std::int64_t pieces = std::int64_t{128} * num_threads();
  const double time = run_pieces(pieces, [&](std::int64_t) { loop.run(kSteps); });
  return 2.0 * loop.multiply_adds * kSteps * static_cast<double>(pieces) / time;
}

}  // namespace

BandwidthProbe::BandwidthProbe() : memory_(Device{}, kProbeBytes) {
  // Pages that were never written all read from the same page of zeros.
  run_pieces(kPieces, [&](std::int64_t piece) {
    std::memset(static_cast<char*>(memory_.data()) + piece * kPieceBytes, 1, kPieceBytes);
  });
  std::vector<ReadPattern> patterns;
  for (const int streams : {1, 2, 4, 8})
    patterns.insert(patterns.end(), {{streams}, {streams, 8 << 10, true}, {streams, 16 << 10}});
  // Bandwidth drifts, so the patterns take many short turns, each on the memory read longest ago.
  constexpr int kTurns = 5;  // Prime to the number of patterns, so that each reads all of it.
  constexpr std::int64_t kTurnPieces = kPieces / kTurns;
  std::vector<double> times(patterns.size());
  for (std::size_t turn = 0; turn < kTurns * patterns.size(); ++turn) {
    const std::size_t index = turn % patterns.size();
    times[index] += time(patterns[index], turn % kTurns * kTurnPieces, kTurnPieces);
  }
  pattern_ = patterns[std::ranges::min_element(times) - times.begin()];
}

double BandwidthProbe::measure() const { return kProbeBytes / time(pattern_, 0, kPieces); }

double BandwidthProbe::time(ReadPattern pattern, std::int64_t first, std::int64_t pieces) const {
  const auto* bytes = static_cast<const char*>(memory_.data());
  return run_pieces(pieces, [&](std::int64_t piece) {
    touch_lines(bytes + (first + piece) * kPieceBytes, pattern);
  });
}

double measure_peak(std::string_view path, Arithmetic narrowest) {
  std::vector<PeakLoop> loops = vector_loops();
  const std::string word = ' ' + std::string(path) + ' ';
  std::erase_if(loops, [&](const PeakLoop& loop) { return !loop.paths.contains(word); });
  if (loops.empty()) {
    loops = {{"", Arithmetic::f32, kPortableLanes<float>, portable_loop<float>},
             {"", Arithmetic::int8, kPortableLanes<std::uint16_t>, portable_loop<std::uint16_t>}};
  }
  double peak = 0;
  for (const PeakLoop& loop : loops) {
    if (loop.arithmetic <= narrowest) peak = std::max(peak, operations_per_microsecond(loop));
  }
  return peak;
}

}  // namespace nybble::cli
