#include "backend/cpu/vector/target.hpp"

#define NYBBLE_PATH neon
#define NYBBLE_STREAMS 1

#include "backend/cpu/vector/neon.hpp"

#include "backend/cpu/loops/f32.hpp"

namespace nybble::cpu::neon {

constinit const FloatKernels kFloat = kFloatKernels;

}  // namespace nybble::cpu::neon
