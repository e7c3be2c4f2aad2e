#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "nybble/device.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"
#include "nybble/matmul.hpp"

namespace nybble {

/// Single products with one kind of weight.
struct TuningRequest {
  MatrixSpec b;
  std::vector<std::int64_t> rows;  ///< Each an M.
  DType a = DType::bf16;
  Precision precision = Precision::exact;
};

struct TimedKernel {
  std::string name;  ///< As `kernel_name` gives it.
  double microseconds = 0;
};

struct TuningResult {
  std::int64_t m = 0;
  int candidates = 0;   ///< How many were timed.
  TimedKernel untuned;  ///< The cost model's choice.
  TimedKernel winner;   ///< The same, unless another was clearly quicker.
};

/// Times kernels on a CUDA GPU, which should be idle, and adds the winners to its cache. From then
/// on `matmul` uses them, here and in processes that start later, except with `batch_invariant`.
/// A winner may sum in another order, and so change a result's last bits.
NYBBLE_API std::vector<TuningResult> tune(Device device, const TuningRequest& request);

/// The file that holds the winners for this GPU and this build. It may be deleted at any time.
NYBBLE_API std::filesystem::path tuning_cache(Device device);

}  // namespace nybble
