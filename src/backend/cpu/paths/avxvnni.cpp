#include "backend/cpu/vector/target.hpp"

#define NYBBLE_PATH avxvnni
#define NYBBLE_STREAMS 4
NYBBLE_TARGET_BEGIN("avx2,fma,f16c,avxvnni")

#include "backend/cpu/vector/avx2.hpp"

#include "backend/cpu/vector/dot_vnni.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::avxvnni {

constinit const Loops kInt8 = kInt8Loops;

}  // namespace nybble::cpu::avxvnni

NYBBLE_TARGET_END
