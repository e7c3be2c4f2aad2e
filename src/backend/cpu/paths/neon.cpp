#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::neon {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH neon

#include "backend/cpu/vector/neon.hpp"

#include "backend/cpu/loops/f32.hpp"

namespace nybble::cpu::neon {

constinit const FloatKernels kFloat = kFloatKernels;

}  // namespace nybble::cpu::neon
