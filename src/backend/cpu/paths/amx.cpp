#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::amx {
constexpr int kCodeStreams = 4;
}

#define NYBBLE_PATH amx
NYBBLE_TARGET_BEGIN(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16,amx-int8")

#include "backend/cpu/vector/avx512.hpp"

#include "backend/cpu/vector/amx.hpp"
#include "backend/cpu/vector/bf16_avx512.hpp"

#include "backend/cpu/loops/amx_bf16.hpp"
#include "backend/cpu/loops/amx_int8.hpp"

namespace nybble::cpu::amx {

namespace {

template <class Row>
constexpr Loop loop_over(decltype(Loop::prepare) prepare, decltype(Loop::multiply) multiply) {
  return {Row::kCols, sizeof(Row), kTileRows, 512, prepare, multiply};
}

}  // namespace

constinit const Loop kBf16 = loop_over<Bf16Row>(prepare_plain<Bf16Math, Bf16Row>, multiply_bf16);
constinit const Loop kLongSteps =
    loop_over<Int8Row>(prepare_quantized<Int8Row, 0>, multiply_long_steps);

}  // namespace nybble::cpu::amx

NYBBLE_TARGET_END
