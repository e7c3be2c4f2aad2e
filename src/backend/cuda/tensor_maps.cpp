#include "backend/cuda/tensor_maps.hpp"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cuda/runtime.hpp"

namespace nybble::cuda {
namespace {

struct Boxes {
  const void* data;
  CUtensorMapDataType type;
  std::array<std::int64_t, 3> extent;
  std::array<std::int64_t, 2> pitch;  ///< In bytes, of the second and third axes.
  std::array<int, 3> box;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
};

TensorMap encode(const Boxes& boxes) {
  static auto* const kEncode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr std::array<cuuint32_t, 3> kEveryElement = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      kEncode(&map, boxes.type, 3, const_cast<void*>(boxes.data),
              std::bit_cast<std::array<cuuint64_t, 3>>(boxes.extent).data(),
              std::bit_cast<std::array<cuuint64_t, 2>>(boxes.pitch).data(),
              std::bit_cast<std::array<cuuint32_t, 3>>(boxes.box).data(), kEveryElement.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, boxes.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::device_failure, "CUDA failed while describing a tensor: error ", status);
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

TensorMaps tensor_maps(const Arguments& args, int tile_bytes) {
  const Activations& a = args.a;
  const Weights& b = args.b;
  const Tiling& tiling = args.tiling;
  const KernelShape kernel{Loop::tma, tiling.tokens, false, tiling.f32};
  const int panels = tiling.row_teams * kernel.team_panels();
  const auto activations = [&](std::int64_t bytes, std::int64_t lines, int box_tokens,
                               int box_lines) {
    return encode({a.data,
                   CU_TENSOR_MAP_DATA_TYPE_UINT16,
                   {bytes / 2, a.tokens, lines},
                   {a.pitch, kLineBytes},
                   {kLineBytes / 2, box_tokens, box_lines},
                   CU_TENSOR_MAP_SWIZZLE_128B});
  };
  const int last_tokens = a.tokens % tiling.stage_tokens;
  // A box is at most 256 elements long, so weights go as 8-byte elements, and tiles as halves.
  const int half_tile = tile_bytes / 2;
  return {
      activations(kLineBytes, std::max<std::int64_t>(a.row_bytes / kLineBytes, 1),
                  tiling.stage_tokens, tiling.k_teams * kernel.token_lines()),
      a.row_bytes % kLineBytes != 0 ? activations(a.row_bytes, 1, tiling.stage_tokens, 1)
                                    : TensorMap{},
      last_tokens != 0 ? activations(a.row_bytes, 1, last_tokens, 1) : TensorMap{},
      encode({b.codes,
              CU_TENSOR_MAP_DATA_TYPE_UINT64,
              {half_tile / 8, std::int64_t{2} * b.tiles, b.panels},
              {half_tile, std::int64_t{tile_bytes} * b.tiles},
              {half_tile / 8, 2 * tiling.k_teams, panels}}),
      encode({b.records,
              CU_TENSOR_MAP_DATA_TYPE_UINT64,
              {b.panel_record_bytes / 8, 1, b.panels},
              {b.panel_record_bytes, b.panel_record_bytes},
              {tiling.window_bytes / 8, 1, panels}}),
  };
}

}  // namespace nybble::cuda
