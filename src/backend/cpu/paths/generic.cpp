#include "backend/cpu/vector/target.hpp"

#define NYBBLE_PATH generic
#define NYBBLE_STREAMS 1

#include "backend/cpu/vector/generic.hpp"

#include "backend/cpu/loops/f32.hpp"

namespace nybble::cpu::generic {

constinit const FloatKernels kFloat = kFloatKernels;

}  // namespace nybble::cpu::generic
