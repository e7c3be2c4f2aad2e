#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::avx512 {
constexpr int kCodeStreams = 4;
}

#define NYBBLE_PATH avx512
NYBBLE_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#include "backend/cpu/vector/avx512.hpp"

#include "backend/cpu/vector/dot_vnni.hpp"

#include "backend/cpu/loops/f32.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::avx512 {

constinit const FloatKernels kFloat = kFloatKernels;
constinit const Loops kInt8 = kInt8Loops;

}  // namespace nybble::cpu::avx512

NYBBLE_TARGET_END
