#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::dotprod {
constexpr int kCodeStreams = 1;
}

#define NYBBLE_PATH dotprod
NYBBLE_TARGET_BEGIN("arch=armv8.2-a+dotprod")

#include "backend/cpu/vector/neon.hpp"

#include "backend/cpu/vector/dot_neon.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::dotprod {

constinit const Loops kInt8 = kInt8Loops;

}  // namespace nybble::cpu::dotprod

NYBBLE_TARGET_END
