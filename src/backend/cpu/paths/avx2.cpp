#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::avx2 {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH avx2
NYBBLE_TARGET_BEGIN("avx2,fma,f16c")

#include "backend/cpu/vector/avx2.hpp"

#include "backend/cpu/vector/dot_avx2.hpp"

#include "backend/cpu/loops/f32.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::avx2 {

constinit const FloatKernels kFloat = kFloatKernels;
constinit const Loops kInt8 = kInt8Loops;

}  // namespace nybble::cpu::avx2

NYBBLE_TARGET_END
