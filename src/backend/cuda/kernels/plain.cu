// The kernel that takes any problem on any GPU, in f32.

#include "backend/cuda/kernel_table.hpp"
#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/items.cuh"
#include "backend/cuda/kernels/run.cuh"

namespace nybble::cuda {
namespace {

template <Scheme kScheme>
NYBBLE_DEVICE float value_of(const Weights& b, int code) {
  if constexpr (kScheme.code == Code::integer) return static_cast<float>(code);
  if constexpr (kScheme.code == Code::table) return b.unit_table[code];
  // With its mantissa in f16's place, the code reads as its value times a power of two.
  constexpr FloatFields kFields = fields_of(kScheme.code);
  constexpr float kToValue = power_of_two(15 - kFields.bias());
  constexpr int kSign = 1 << (kScheme.bits - 1);
  const auto magnitude = static_cast<std::uint16_t>((code % kSign) << (10 - kFields.mantissa));

  return __half2float(__ushort_as_half(magnitude)) * (code >= kSign ? -kToValue : kToValue);
}

template <Scheme kScheme>
NYBBLE_DEVICE void prefetch_tile(const Weights& b, int strip, int tile) {
  constexpr int kStripBytes = kScheme.map().tile_bytes() / kTileStrips;
  if (tile >= b.tiles) return;
  const std::int64_t panel = strip / kTileStrips;
  const std::int64_t index = (((panel * b.tiles) + tile) * kTileStrips) + (strip % kTileStrips);
  prefetch_line(b.codes + (index * kStripBytes) + (lane_index() * kStripBytes / kLanes));
  prefetch_line(b.records + (panel * b.panel_record_bytes) + b.window_at(tile) +
                (lane_index() * 8));
}

/// A warp's view of a product whose A is f32, in whole tiles.
struct StagedTokens {
  const Arguments& args;

  [[nodiscard]] static NYBBLE_DEVICE int strip() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] NYBBLE_DEVICE std::int64_t pitch() const { return args.a.pitch; }
  [[nodiscard]] NYBBLE_DEVICE const std::byte* data() const { return args.a.data; }
  /// Where in a row a tile starts.
  [[nodiscard]] static NYBBLE_DEVICE int first_col(int tile) { return tile * kTile.cols; }
  NYBBLE_DEVICE void fetch(int /*tile*/) const {}
};

/// The same of a group's item. Nothing has staged its A, so the warp does that for each tile.
struct GatheredTokens {
  const GroupItem& args;
  float (&staged)[kPlainTokens][kTile.cols];

  [[nodiscard]] NYBBLE_DEVICE int strip() const { return args.row_tile; }
  [[nodiscard]] NYBBLE_DEVICE std::int64_t pitch() const { return sizeof staged[0]; }
  [[nodiscard]] NYBBLE_DEVICE const std::byte* data() const {
    return reinterpret_cast<const std::byte*>(staged);
  }
  [[nodiscard]] static NYBBLE_DEVICE int first_col(int /*tile*/) { return 0; }
  NYBBLE_DEVICE void fetch(int tile) const {
    __syncwarp();
#pragma unroll 1
    for (int own = lane_index(); own < kTile.cols; own += kLanes) {
      const int col = args.a.column((tile * kTile.cols) + own);
      float values[kPlainTokens] = {};
#pragma unroll
      for (int token = 0; token < kPlainTokens; ++token) {
        if (col >= 0 && token < args.tokens)
          values[token] = load_element(args.token_rows[token], args.a.matrix.dtype, col);
      }
#pragma unroll
      for (int token = 0; token < kPlainTokens; ++token) staged[token][own] = values[token];
    }
    __syncwarp();
  }
};

/// Adds a lane's share of one tile of a strip to sums[token], for its two rows.
template <Scheme kScheme, class Tokens>
NYBBLE_DEVICE void multiply_tile(const Tokens& a, const float* values, int strip, int tile,
                                 float2 gain, const std::byte* activations, int tokens,
                                 float2 (&sums)[kPlainTokens]) {
  constexpr FragmentMap kMap = kScheme.map();
  constexpr int kTileBytes = kMap.tile_bytes();
  const Weights& b = a.args.b;
  const std::int64_t panel = strip / kTileStrips;
  const std::byte* codes = b.codes + (((panel * b.tiles) + tile) * kTileBytes);
  const Window window{b.records + (panel * b.panel_record_bytes) + b.window_at(tile), tile};
  int group = -1;
  float2 scale = {};
  typename Record<kScheme>::Offsets offsets = {};
#pragma unroll 1
  for (int index = 0; index < kStripRuns; ++index) {
    const Run<kMap> run(codes, strip % kTileStrips, index);
    unrolled<kRunSteps>([&](auto run_step) {
      constexpr int kRunStep = decltype(run_step)::value;
      const int step = (index * kRunSteps) + kRunStep;
      if (const int next = b.group_at((tile * kTileSteps) + step); next != group) {
        const Record<kScheme> record(b, window, tile, step, lane_row(strip * kStripRows));
        group = next;
        scale = record.scales() * gain;
        offsets = record.zeros_and_biases();
        offsets.bias = offsets.bias * gain;
      }
      float w[8];
      unrolled<8>([&](auto slot) {
        constexpr int kSlot = decltype(slot)::value;
        const float value =
            values[run.template gather<(8 * kRunStep) + kSlot, Placement{0}, false>(0)];
        w[kSlot] = kSlot / 2 % 2 == 0 ? fmaf(value - offsets.zero.x, scale.x, offsets.bias.x)
                                      : fmaf(value - offsets.zero.y, scale.y, offsets.bias.y);
      });
      const std::byte* x =
          activations +
          (sizeof(float) * (Tokens::first_col(tile) + (step * kStepCols) + (lane_index() % 4 * 2)));
#pragma unroll
      for (int token = 0; token < kPlainTokens; ++token) {
        if (token >= tokens) break;
        const auto low = read<float2>(x + (token * a.pitch()));
        const auto high = read<float2>(x + (token * a.pitch()) + (8 * sizeof(float)));
        float2& sum = sums[token];
        sum.x = fmaf(w[5], high.y, fmaf(w[4], high.x, fmaf(w[1], low.y, fmaf(w[0], low.x, sum.x))));
        sum.y = fmaf(w[7], high.y, fmaf(w[6], high.x, fmaf(w[3], low.y, fmaf(w[2], low.x, sum.y))));
      }
    });
  }
}

/// A block takes one strip and a few tokens at a time, and its warps split K.
template <int kIndex, class Tokens>
NYBBLE_DEVICE void multiply_strip(const Tokens& a) {
  constexpr Scheme kScheme = kSchemes[kIndex].scheme;
  constexpr int kPairs = kStripRows / 2;
  __shared__ float values[1 << kScheme.bits];
  __shared__ float2 partials[kPlainWarps][kPlainTokens][kPairs];
  const auto& args = a.args;
  if (thread_index() < (1 << kScheme.bits))
    values[thread_index()] = value_of<kScheme>(args.b, thread_index());

  const int strip = a.strip();
  const int warp = warp_index();
  const PairRange range(args.b.row_ranges + lane_row(strip * kStripRows));
  const Writer writer(args.out);
  for (int first = static_cast<int>(blockIdx.y) * kPlainTokens; first < writer.tokens();
       first += static_cast<int>(gridDim.y) * kPlainTokens) {
    __syncthreads();
    const std::byte* activations = a.data() + (first * a.pitch());
    float2 sums[kPlainTokens] = {};
    for (int tile = warp; tile < args.b.tiles; tile += kPlainWarps) {
      // A warp has too few loads in flight to hide memory's latency by itself.
      constexpr int kAhead = 3;
      for (int i = tile == warp ? 1 : kAhead; i <= kAhead; ++i)
        prefetch_tile<kScheme>(args.b, strip, tile + (i * kPlainWarps));
      a.fetch(tile);
      multiply_tile<kScheme>(a, values, strip, tile, range.gain, activations,
                             writer.tokens() - first, sums);
    }
#pragma unroll
    for (int token = 0; token < kPlainTokens; ++token) {
      float2 sum = sums[token];
      for (const int other : {1, 2}) {
        sum = {sum.x + __shfl_xor_sync(kAllLanes, sum.x, other),
               sum.y + __shfl_xor_sync(kAllLanes, sum.y, other)};
      }
      if (lane_index() % 4 == 0) partials[warp][token][lane_index() / 4] = sum * range.factor;
    }
    __syncthreads();
    if (thread_index() < kPlainTokens * kPairs) {
      const int token = thread_index() / kPairs;
      const int pair = thread_index() % kPairs;
      float2 total = {};
      for (const auto& part : partials)
        total = {total.x + part[token][pair].x, total.y + part[token][pair].y};
      writer.write(first + token, (strip * kStripRows) + (2 * pair), total);
    }
  }
}

template <int kIndex>
__global__ __launch_bounds__(kPlainWarps* kLanes) void plain_kernel(
    const __grid_constant__ Arguments args) {
  release_next_kernel();
  await_previous_kernel();
  multiply_strip<kIndex>(StagedTokens{args});
}

template <int kIndex>
__global__ __launch_bounds__(kPlainWarps* kLanes, kPlainGroupBlocks) void grouped_plain_kernel(
    const __grid_constant__ GroupArguments group) {
  NYBBLE_DYNAMIC_SHARED(shared, 16);
  __shared__ __align__(8) float staged[kPlainWarps][kPlainTokens][kTile.cols];
  for_each_item(group, shared, [&](const GroupItem& item) {
    multiply_strip<kIndex>(GatheredTokens{item, staged[warp_index()]});
  });
}

template <std::size_t kIndex = 0>
const void* find_plain_kernel(std::size_t scheme, bool grouped) {
  constexpr Scheme kScheme = kSchemes[kIndex].scheme;
  if constexpr (kScheme.is_general()) {
    if (scheme == kIndex)
      return grouped ? entry_of(&grouped_plain_kernel<kIndex>) : entry_of(&plain_kernel<kIndex>);
  }
  if constexpr (kIndex + 1 < kSchemes.size()) return find_plain_kernel<kIndex + 1>(scheme, grouped);
  return nullptr;
}

}  // namespace

const void* plain_entry(int scheme, bool grouped) { return find_plain_kernel(scheme, grouped); }

}  // namespace nybble::cuda
