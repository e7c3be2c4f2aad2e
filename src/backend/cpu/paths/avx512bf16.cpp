#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::avx512bf16 {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH avx512bf16
NYBBLE_TARGET_BEGIN(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")

#include "backend/cpu/vector/avx512.hpp"

#include "backend/cpu/vector/bf16_avx512.hpp"
#include "backend/cpu/vector/dot_vnni.hpp"
#include "backend/cpu/vector/vbmi.hpp"

#include "backend/cpu/loops/f32.hpp"
#include "backend/cpu/loops/fused_bf16.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::avx512bf16 {

constinit const FloatKernels kFloat = kFloatKernels;
// AMD's cores decode in pipes that do not multiply, so decoding again costs them little.
constinit const Loops kInt8 = {kInt8Loops.few_rows, kInt8Loops.many_rows, 6 * kFusedDots.rows};

using Row = PlainRow<Bf16Math, 256>;

constinit const Loop kBf16 = {
    Row::kCols, sizeof(Row), 1, 288, prepare_plain<Bf16Math, Row>, multiply_decoded<Bf16Math, Row>};
constinit const Loop kTableBf16 = fused_loop<Bf16Math>(multiply_fused_bf16);

}  // namespace nybble::cpu::avx512bf16

NYBBLE_TARGET_END
