#pragma once

#include "backend/cuda/kernels/tma_ring.cuh"

namespace nybble::cuda {

NYBBLE_DEVICE int log2_of(int power_of_two) { return __popc(power_of_two - 1); }

/// Brings the parts of each unit of sums together, from the k teams and the cluster's blocks. The
/// strips are dealt to the blocks in turn, and each block adds up and writes its own.
template <KernelShape kShape>
class Exchange {
 public:
  NYBBLE_DEVICE Exchange(const Arguments& args, const Item& item, std::byte* ring, Barrier summed)
      : tiling_(args.tiling),
        item_(item),
        units_(reinterpret_cast<float4*>(ring + tiling_.sums_at)),
        summed_(summed),
        parts_(tiling_.splits * tiling_.k_teams),
        split_bits_(log2_of(tiling_.splits)) {}

  /// Sends a warp's sums for one of the item's strips.
  NYBBLE_DEVICE void send(int k_team, int strip, const float (&sums)[kShape.tokens / 2],
                          float scale, float2 factors) const {
    const int owner = strip & (tiling_.splits - 1);
    const int part = (split_index() * tiling_.k_teams) + k_team;
    float4* first = unit((strip >> split_bits_) * kOctets) + (part * kLanes) + lane_index();
    const auto for_each_unit = [&](auto put) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        put(first + (octet * parts_ * kLanes), unit_of(sums, octet, scale, factors));
    };
    if (owner == split_index()) {
      for_each_unit([](float4* to, float4 values) { *to = values; });
    } else {
      for_each_unit([&](float4* to, float4 values) {
        send_to_block(cluster_rank(tiling_, owner, sharer_index(tiling_)), shared_address(to),
                      values, summed_);
      });
    }
  }

  /// Called by each of the block's consumer warps.
  NYBBLE_DEVICE void receive_and_write(const Writer& writer, int warp, int warps) const {
    const int strips = item_.teams().size * kShape.team_strips();
    const int units = ((strips + tiling_.splits - 1 - split_index()) >> split_bits_) * kOctets;
    const auto target_of = [&](int index) {
      const int strip = (item_.teams().begin * kShape.team_strips()) +
                        (index / kOctets * tiling_.splits) + split_index();
      return writer.target(item_.first_token() + (index % kOctets * 8), strip);
    };
    if (thread_index() == 0)
      summed_.arrive_expecting(units * (parts_ - tiling_.k_teams) * kUnitBytes);
    int index = warp * kAtOnce;
    Writer::Target target = target_of(index);
    sync_threads(kConsumerBarrier, warps * kLanes);
    if (index >= units) return;
    if (tiling_.splits > 1) summed_.await(0);
#pragma unroll 1
    for (;; target = target_of(index)) {
      float4 totals[kAtOnce];
      add_up(unit(index), parts_, totals);
      writer.write_units(target, totals);
      index += warps * kAtOnce;
      if (index >= units) return;
    }
  }

 private:
  static constexpr int kOctets = kShape.tokens / 8;
  static constexpr int kAtOnce = kShape.units_at_once();

  [[nodiscard]] NYBBLE_DEVICE float4* unit(int index) const {
    return units_ + (index * parts_ * kLanes);
  }

  const Tiling& tiling_;
  const Item& item_;
  float4* units_;
  Barrier summed_;
  int parts_;
  int split_bits_;
};

}  // namespace nybble::cuda
