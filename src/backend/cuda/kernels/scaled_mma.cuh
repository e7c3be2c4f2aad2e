#pragma once

// The block-scaled `mma.sync`, and the model of it that runs on every other GPU.

#include <cstdint>

#include "backend/cuda/kernels/steps.cuh"
#include "backend/cuda/scaled_instruction.hpp"

namespace nybble::cuda {

/// A lane's share of an operand of the instruction.
template <int kRegisters>
struct ScaledFragment {
  std::uint32_t codes[kRegisters];
  std::uint32_t scales;
};

#if __CUDA_ARCH__ / 100 == 12

/// Returns sums + a x b^T. The selectors are 0: a quad's first lanes give their low bytes as
/// scales.
template <ScaledInstruction kForm>
NYBBLE_DEVICE float4 scaled_mma(float4 sums, ScaledFragment<4> a, ScaledFragment<2> b) {
#define NYBBLE_SCALED_MMA(shape, kind, count, types, scale)                                  \
  asm("mma.sync.aligned." shape ".row.col.kind::" kind ".block_scale.scale_vec::" count      \
      ".f32." types ".f32." scale                                                            \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0,0}, %11, {0,0};"       \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                               \
      : "r"(a.codes[0]), "r"(a.codes[1]), "r"(a.codes[2]), "r"(a.codes[3]), "r"(b.codes[0]), \
        "r"(b.codes[1]), "r"(a.scales), "r"(b.scales))
  if constexpr (kForm.scale == Scale::e4m3) {
    NYBBLE_SCALED_MMA("m16n8k64", "mxf4nvf4", "4X", "e2m1.e2m1", "ue4m3");
  } else if constexpr (kForm.bits() == 4) {
    NYBBLE_SCALED_MMA("m16n8k64", "mxf4", "2X", "e2m1.e2m1", "ue8m0");
  } else if constexpr (kForm.a == Code::e4m3 && kForm.b == Code::e4m3) {
    NYBBLE_SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e4m3.e4m3", "ue8m0");
  } else if constexpr (kForm.a == Code::e4m3) {
    NYBBLE_SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e4m3.e5m2", "ue8m0");
  } else if constexpr (kForm.b == Code::e4m3) {
    NYBBLE_SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e5m2.e4m3", "ue8m0");
  } else {
    NYBBLE_SCALED_MMA("m16n8k32", "mxf8f6f4", "1X", "e5m2.e5m2", "ue8m0");
  }
#undef NYBBLE_SCALED_MMA
  return sums;
}

#else

/// The values of the codes in a register of some lane.
template <int kBits>
struct HeldCodes {
  float values[32 / kBits];

  HeldCodes() = default;
  NYBBLE_DEVICE HeldCodes(const std::uint32_t* registers, Holder holder, const CodeReader& reader) {
    const std::uint32_t codes = __shfl_sync(kAllLanes, registers[holder.reg], holder.lane);
    for (int i = 0; i < 32 / kBits; ++i) values[i] = reader.value<kBits>(codes >> (i * kBits));
  }
};

/// The instruction's e4m3 scales have no sign.
NYBBLE_DEVICE double modelled_scale(Scale type, std::uint32_t scales, int group) {
  const std::uint32_t byte = (scales >> (8 * group)) & 0xFF;
  return type == Scale::e4m3 ? CodeReader(Code::e4m3).value<8>(byte & 0x7F) : e8m0_value(byte);
}

/// Each lane fetches the two rows and two columns of its sums from the lanes that hold them. The
/// hardware adds in an order of its own, so the bits agree only where sums are exact.
template <ScaledInstruction kForm>
[[gnu::noinline]] __device__ float4 scaled_mma(float4 sums, ScaledFragment<4> a,
                                               ScaledFragment<2> b) {
  // A template's parameter is an object in the host's memory.
  constexpr ScaledInstruction kThis = kForm;
  const CodeReader a_reader(kThis.a);
  const CodeReader b_reader(kThis.b);
  // Sum 2i + j is of row i and column j, and sum 3i names both.
  SumPlace places[2];
  std::uint32_t a_scales[2];
  std::uint32_t b_scales[2];
  for (int i = 0; i < 2; ++i) {
    places[i] = ScaledInstruction::sum_place(lane_index(), 3 * i);
    a_scales[i] = __shfl_sync(kAllLanes, a.scales, ScaledInstruction::a_scale_lane(places[i].row));
    b_scales[i] =
        __shfl_sync(kAllLanes, b.scales, ScaledInstruction::b_scale_lane(places[i].column));
  }

  double totals[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll 1
  for (int k = 0; k < kThis.depth(); k += kThis.register_codes()) {
    HeldCodes<kThis.bits()> rows[2];
    HeldCodes<kThis.bits()> columns[2];
    double row_scales[2];
    double column_scales[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = {a.codes, kThis.a_holder(places[i].row, k), a_reader};
      columns[i] = {b.codes, kThis.b_holder(places[i].column, k), b_reader};
      row_scales[i] = modelled_scale(kThis.scale, a_scales[i], k / kThis.group());
      column_scales[i] = modelled_scale(kThis.scale, b_scales[i], k / kThis.group());
    }
    for (int sum = 0; sum < 4; ++sum) {
      float products = 0;
      for (int i = 0; i < kThis.register_codes(); ++i)
        products += rows[sum / 2].values[i] * columns[sum % 2].values[i];
      totals[sum] += products * row_scales[sum / 2] * column_scales[sum % 2];
    }
  }
  return {static_cast<float>(totals[0]), static_cast<float>(totals[1]),
          static_cast<float>(totals[2]), static_cast<float>(totals[3])};
}

#endif

}  // namespace nybble::cuda
