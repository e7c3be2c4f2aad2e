#pragma once

// Each file in paths/ compiles the headers of vector/ and loops/ for one instruction set:
//
//     namespace nybble::cpu::avx2 { constexpr int kCodeStreams = 1; }
//     #define NYBBLE_PATH avx2
//     NYBBLE_TARGET_BEGIN("avx2,fma,f16c")
//     #include ...
//     NYBBLE_TARGET_END
//
// Compiler flags would also apply to the inline functions of every other header, and the linker
// could hand that copy to generic code. So everything shared is included here, ahead of the
// target, and everything after it goes into a namespace of the path's own.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "backend/cpu/kernels.hpp"
#include "support/arithmetic.hpp"
#include "support/grid.hpp"

#define NYBBLE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define NYBBLE_TARGET_BEGIN(features) \
  NYBBLE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define NYBBLE_TARGET_END NYBBLE_PRAGMA(clang attribute pop)
#else
#define NYBBLE_TARGET_BEGIN(features) \
  NYBBLE_PRAGMA(GCC push_options) NYBBLE_PRAGMA(GCC target(features))
#define NYBBLE_TARGET_END NYBBLE_PRAGMA(GCC pop_options)
#endif
