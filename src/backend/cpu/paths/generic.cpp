#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::generic {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH generic

#include "backend/cpu/vector/generic.hpp"

#include "backend/cpu/loops/f32.hpp"

namespace nybble::cpu::generic {

constinit const FloatKernels kFloat = kFloatKernels;

}  // namespace nybble::cpu::generic
