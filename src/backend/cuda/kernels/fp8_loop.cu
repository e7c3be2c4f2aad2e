// Hopper's main loop for FP8 x FP8. The tensor cores take both sides' codes as they are. They keep
// too few bits for a long sum, so what they have added up is moved to other registers now and then.
//
// The ring and its producer are the tma loop's. Beside the producer, three warps take turns to give
// each stage its scales: each token's, times that of B's block.

#include "backend/cuda/fp8_arguments.hpp"
#include "backend/cuda/kernels/steps.cuh"
#include "backend/cuda/kernels/tma_ring.cuh"
#include "backend/cuda/kernels/wgmma_tile.cuh"

namespace nybble::cuda {
namespace {

constexpr KernelShape kShape{Loop::tma, kFp8Tokens};
constexpr Scheme kScheme = {Code::e4m3, 8, kTileSteps, kFloatScales, kNoOffset};
constexpr int kConsumers = kFp8Teams * kShape.team_warps();
constexpr int kScalingWarps = kShape.producer_warps() - 1;
constexpr int kTileProducts = kTile.cols / 32;  // Of wgmma.

/// The stored scales of a lane's two rows in a tile.
NYBBLE_DEVICE float2 scales_of(const Weights& b, int row, int tile) {
  const std::byte* records = b.records + (row / kTile.rows * b.panel_record_bytes);
  return Record<kScheme>(b, {records + b.window_at(tile), tile}, tile, 0, row).scales();
}

NYBBLE_DEVICE int scales_at(const Tiling& tiling) { return tiling.stage_bytes - kFp8ScaleBytes; }

/// A lane's four sums for tokens 2t and 2t + 1 of an octet, and those for the next octet, find
/// their scales in one vector.
constexpr int place_of_scale(int token) {
  return (token & ~15) + (token % 8 / 2 * 4) + (token % 16 / 8 * 2) + (token % 2);
}

/// One of the warps that take turns at the stages' scales.
NYBBLE_DEVICE void supply_scales(const Fp8Arguments& args, std::byte* ring, Cursor cursor,
                                 int warp) {
  constexpr int kEach = kFp8Tokens / kLanes;
  const Tiling& tiling = args.tiling;
  const ScaledView& a = args.scaled_a;
  const auto groups = static_cast<int>(a.groups());
  const Divisor group_of(static_cast<int>(ceil_div(a.group_cols(), kTile.cols)));
  int turn = 0;
  for (Item item(tiling);; item.advance(tiling)) {
    const float* rows[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned token =
          min(item.first_token() + (i * kLanes) + lane_index(), args.a.tokens - 1);
      rows[i] = static_cast<const float*>(a.scales) +
                (std::int64_t{token / a.format.scale_rows} * groups);
    }
    const int first_row =
        min(item.teams().begin * kShape.team_panels(), args.b.panels - 1) * kTile.rows;
#pragma unroll 1
    for (int tile = 0; tile < args.b.tiles; ++tile, cursor.advance(tiling.stages)) {
      if (turn == warp) {
        const float block = args.b_has_blocks ? scales_of(args.b, first_row, tile).x : 1;
        float scales[kEach];
#pragma unroll
        for (int i = 0; i < kEach; ++i) scales[i] = rows[i][group_of.divide(tile)];
        cursor.await_drained();
        auto* to = array_at<float>(ring, (cursor.stage() * tiling.stage_bytes) + scales_at(tiling));
#pragma unroll
        for (int i = 0; i < kEach; ++i)
          to[(i * kLanes) + place_of_scale(lane_index())] = scales[i] * block;
        __syncwarp();
        if (lane_index() == 0) cursor.filled().arrive();
      }
      turn = turn + 1 < kScalingWarps ? turn + 1 : 0;
    }
    if (item.is_last(tiling)) return;
  }
}

/// Takes a strip's codes from their packed order to that of the fp8 instruction, in which lane
/// 4g + t has columns 4t to 4t + 3 of each step. Two of the lanes that share its rows hold them.
class CodeShuffler {
 public:
  /// Lanes start at different words, so that no two meet in a bank.
  NYBBLE_DEVICE explicit CodeShuffler(int strip)
      : first_((strip * kStripRows * kTile.cols) + (lane_index() / 4 * 64) +
               (lane_index() % 2 * 32) + (lane_index() / 2 % 2 * 4) + (lane_index() / 8 * 8)),
        swaps_steps_(lane_index() / 8 % 2 != 0),
        even_row_(lane_index() < 16 ? 0x6420 : 0x2064) {}

  [[nodiscard]] NYBBLE_DEVICE Fragment fragment(const std::byte* codes, int product) const {
    const auto word = [&](int index) {
      return read<std::uint32_t>(codes + (product * kLanes * 16) + (first_ ^ (8 * index)));
    };
    const std::uint32_t words[] = {word(0), word(1), word(2), word(3)};
    Fragment result;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const std::uint32_t one = swaps_steps_ ? words[1 - step] : words[step];
      const std::uint32_t other = swaps_steps_ ? words[3 - step] : words[2 + step];
      result.regs[2 * step] = __byte_perm(one, other, even_row_);
      result.regs[(2 * step) + 1] = __byte_perm(one, other, even_row_ + 0x1111);
    }
    return result;
  }

 private:
  int first_;
  bool swaps_steps_;
  std::uint32_t even_row_;
};

/// A consumer warp, which has one strip by all of a tile's tokens.
class Consumer {
  static constexpr int kSums = kFp8Tokens / 2;
  using Sums = float[kSums];

 public:
  NYBBLE_DEVICE Consumer(const Fp8Arguments& args, std::byte* ring, Cursor cursor, int warp)
      : args_(args),
        tiling_(args.tiling),
        ring_(ring),
        cursor_(cursor),
        warp_(warp),
        codes_(warp) {}

  NYBBLE_DEVICE void run() {
    for (Item item(tiling_);; item.advance(tiling_)) {
      const int strip = (item.teams().begin * kShape.team_strips()) + warp_;
      const float2 factors = row_factors(strip);
      Sums sums = {};
      if (args_.b_has_blocks || args_.scaled_a.format.group != 0) {
        multiply_scaling_each_tile(sums);
      } else {
        multiply_scaling_once(sums);
      }
      Writer(args_.out).write_sums(item.first_token(), strip, sums, 1, factors);
      if (item.is_last(tiling_)) return;
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE std::byte* stage() const {
    return ring_ + (cursor_.stage() * tiling_.stage_bytes);
  }

  /// Any of the blocks that share a stage's activations may be the next to fill it.
  static NYBBLE_DEVICE void release(Barrier drained) {
    __syncwarp();
    if (lane_index() < kFp8Sharers)
      Barrier{address_in_block(lane_index(), drained.address)}.arrive_in_cluster();
  }

  /// All that the stages' scales leave out. Codes meet no scale, so the row's gain is undone.
  [[nodiscard]] NYBBLE_DEVICE float2 row_factors(int strip) const {
    const Weights& b = args_.b;
    const int row = lane_row(min(strip, (b.panels * kTileStrips) - 1) * kStripRows);
    const PairRange range(b.row_ranges + row);
    const float2 scales = args_.b_has_blocks ? float2{1, 1} : scales_of(b, row, 0);
    const GlobalScale& global = args_.scaled_a.global;
    return scales * range.gain * range.factor *
           (global.divides ? 1 / global.read() : global.read());
  }

  /// Calls `apply(index, scale)` for `kCount` of the lane's sums from `first` on. The first scales
  /// are on their way while `await` waits for those.
  template <int kCount, class Await, class Apply>
  NYBBLE_DEVICE void for_each_scale(const std::byte* stage, int first, Await await,
                                    Apply apply) const {
    const auto* vectors =
        array_at<float4>(stage, scales_at(tiling_)) + (first / 2) + (lane_index() % 4);
    const float4 early[] = {vectors[0], vectors[4]};
    await();
#pragma unroll
    for (int at = 0; at < kCount; at += 8) {
      const float4 vector = at < 16 ? early[at / 8 % 2] : vectors[at / 2];
      const float scales[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) apply(first + at + i, scales[(i / 4 * 2) + (i % 2)]);
    }
  }

  /// There are registers for a second set of half the sums, so the tokens go in two halves.
  NYBBLE_DEVICE void multiply_scaling_each_tile(Sums& sums) {
    constexpr int kHalf = kSums / 2;
    float part[kHalf] = {};
#pragma unroll 1
    for (int tile = 0; tile < args_.b.tiles; ++tile, cursor_.advance(kFp8Stages)) {
      cursor_.await_filled();
      Fragment weights[kTileProducts];
#pragma unroll
      for (int i = 0; i < kTileProducts; ++i)
        weights[i] = codes_.fragment(stage() + tiling_.codes_at, i);
#pragma unroll
      for (int first = 0; first < kSums; first += kHalf) {
        const std::uint64_t activations =
            describe_activations(shared_address(stage()) + (2 * first * kLineBytes));
        wgmma_begin();
        wgmma_e4m3<false>(part, weights[0], activations);
#pragma unroll
        for (int i = 1; i < kTileProducts; ++i)
          wgmma_e4m3<true>(part, weights[i], activations + (2 * i));
        wgmma_commit();
        const auto await = [&] {
          wgmma_await<0>();
          pin(part);
        };
        for_each_scale<kHalf>(stage(), first, await, [&](int i, float scale) {
          sums[i] = fmaf(part[i - first], scale, sums[i]);
        });
      }
      release(cursor_.drained());
    }
  }

  /// A wgmma over all tokens is much quicker, but leaves registers only for 16 more bits of each
  /// sum. So those take its leading bits, and the tensor cores go on from the small remainder.
  NYBBLE_DEVICE void multiply_scaling_once(Sums& sums) {
    std::uint32_t leading[kSums / 2] = {};  // Pairs of bf16.
    const auto half_of = [](std::uint32_t pair, int odd) {
      return __uint_as_float(odd != 0 ? pair & 0xFFFF0000 : pair << 16);
    };
    const std::byte* last = nullptr;
    Barrier held = {};  // wgmmas go on reading a stage after they are queued.
#pragma unroll 1
    for (int left = args_.b.tiles;;) {
#pragma unroll 1
      for (int i = min(left, args_.run_tiles); i > 0; --i, --left, cursor_.advance(kFp8Stages)) {
        cursor_.await_filled();
        last = stage();
        queue_products(sums, 0);
        if (held.address != 0) release(held);
        queue_products(sums, kTileProducts / 2);
        held = cursor_.drained();
      }
      wgmma_await<0>();
      pin(sums);
      if (left == 0) break;
#pragma unroll
      for (int i = 0; i < kSums; i += 2) {
        std::uint32_t& pair = leading[i / 2];
        const float2 total = {sums[i] + half_of(pair, 0), sums[i + 1] + half_of(pair, 1)};
        pair = round_pair(DType::bf16, total);
        sums[i] = total.x - half_of(pair, 0);
        sums[i + 1] = total.y - half_of(pair, 1);
      }
    }
    for_each_scale<kSums>(
        last, 0, [] {},
        [&](int i, float scale) { sums[i] = (sums[i] + half_of(leading[i / 2], i % 2)) * scale; });
    release(held);
  }

  /// Queues half of the stage's products, and waits for those before them.
  NYBBLE_DEVICE void queue_products(Sums& sums, int first) const {
    const Fragment weights[] = {codes_.fragment(stage() + tiling_.codes_at, first),
                                codes_.fragment(stage() + tiling_.codes_at, first + 1)};
    const std::uint64_t activations = describe_activations(shared_address(stage())) + (2 * first);
    wgmma_begin();
    wgmma_fp8<Code::e4m3>(sums, weights[0], activations);
    wgmma_fp8<Code::e4m3>(sums, weights[1], activations + 2);
    wgmma_commit();
    wgmma_await<1>();
  }

  const Fp8Arguments& args_;
  const Tiling& tiling_;
  std::byte* ring_;
  Cursor cursor_;
  int warp_;
  CodeShuffler codes_;
};

__global__ __launch_bounds__(kFp8Threads,
                             1) void fp8_kernel(const __grid_constant__ Fp8Arguments args,
                                                const __grid_constant__ TensorMaps maps) {
  NYBBLE_DYNAMIC_SHARED(shared, 1024);
  const std::uint32_t barriers = shared_address(shared) + args.tiling.barriers_at;
  if (thread_index() < kFp8Stages) {
    const Cursor cursor(barriers, thread_index());
    cursor.filled().initialize(2);
    cursor.drained().initialize(kConsumers * kFp8Sharers);
    publish_barriers();
  }
  touch(args);
  __syncthreads();
  cluster_arrive();
  cluster_await();

  if (const int warp = warp_index(); warp < kConsumers) {
    grow_registers<kShape.consumer_registers()>();
    await_previous_kernel();
    Consumer(args, shared, Cursor(barriers), warp).run();
  } else {
    shrink_registers<40>();
    if (warp > kConsumers) {
      await_previous_kernel();
      supply_scales(args, shared, Cursor(barriers), warp - kConsumers - 1);
    } else if (elect_one()) {
      Producer<kShape> producer(args, maps);
      producer.prefetch();
      producer.run(shared_address(shared), Cursor(barriers));
    }
  }
}

}  // namespace

const void* fp8_loop_entry() { return entry_of(&fp8_kernel); }

}  // namespace nybble::cuda
