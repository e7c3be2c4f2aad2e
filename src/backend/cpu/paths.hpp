#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backend/cpu/kernels.hpp"

namespace nybble::cpu {

/// The kernels for one level of an instruction set. Null stands for an arithmetic that it lacks.
struct Path {
  std::string_view name;
  bool (*is_supported)();
  const FloatKernels* floats;
  const Loops* int8 = nullptr;
  const Loop* bf16 = nullptr;
  /// For few rows, of 4-bit or small float codes without zeros.
  const Loop* table_bf16 = nullptr;
  /// Takes the place of int8's `many_rows` for steps of `kMaxStepCols`.
  const Loop* long_steps = nullptr;
  /// From this many rows on, `bf16` is quicker than int8's `many_rows` too. 0 for never.
  int bf16_beats_int8_from = 0;
  /// If set, says whether the path is quicker here than the one before it. If not, it must be
  /// forced.
  bool (*is_worthwhile)() = nullptr;
};

/// What this build holds, the slowest first.
std::span<const Path> paths();

/// The path of that name, or with an empty name the best that runs here.
/// Throws `ErrorKind::no_device` if the build or the CPU lacks it.
const Path& select_path(std::string_view forced);

std::string processor_name();

}  // namespace nybble::cpu
