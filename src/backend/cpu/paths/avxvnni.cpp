#include "backend/cpu/vector/target.hpp"

namespace nybble::cpu::avxvnni {
constexpr int kCodeStreams = 4;
}

#define NYBBLE_PATH avxvnni
NYBBLE_TARGET_BEGIN("avx2,fma,f16c,avxvnni")

#include "backend/cpu/vector/avx2.hpp"

#include "backend/cpu/vector/dot_vnni.hpp"

#include "backend/cpu/loops/int8.hpp"

namespace nybble::cpu::avxvnni {

constinit const Loops kInt8 = kInt8Loops;

}  // namespace nybble::cpu::avxvnni

NYBBLE_TARGET_END
