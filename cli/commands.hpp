// The subcommands. Each returns whether its checks passed, and throws `Error` on bad input.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "nybble/checkpoint.hpp"
#include "timing/measure.hpp"

namespace nybble::cli {

inline constexpr const char* kDefaultFormat = "int4-g128";

struct Arguments {
  bool json = false;
};

/// What every command that multiplies takes.
struct RunArguments : Arguments {
  std::optional<Device> device;  ///< By default the best one present.
  Recipe recipe;
  Method method;

  [[nodiscard]] Bench open_bench() const { return {device ? *device : best_device(), method}; }
};

struct GemmArguments : RunArguments {
  std::optional<std::string> format;
  std::optional<std::int64_t> m, n, k;
  std::optional<int> groups;  ///< If given, what is not is drawn for each group.
  bool quantize = false;      ///< Round Gaussian weights, rather than draw codes.
};

struct CheckArguments : RunArguments {
  std::string path;
  std::string layer;             ///< Part of the names of the layers to check.
  std::optional<Format> format;  ///< For float layers.
  std::string expected;          ///< A .npy file.
  std::int64_t m = 1;
};

/// Products with each of these formats, shapes, M and precisions.
struct Workloads {
  std::vector<std::string> formats = {kDefaultFormat};
  std::vector<std::string> models;
  std::vector<std::string> shapes;  ///< Each "NxK".
  std::vector<std::int64_t> rows;
  std::vector<Precision> precisions = {Precision::exact};
};

struct BenchArguments : RunArguments {
  Workloads workloads;
};

struct TuneArguments : Arguments {
  std::optional<Device> device;
  std::string path;  ///< A checkpoint, or empty.
  Workloads workloads;
  DType a = DType::bf16;
};

struct QuantizeArguments : Arguments {
  std::string source;
  std::string destination;
  std::string format = kDefaultFormat;
  QuantizeCheckpointOptions options;
};

bool run_info(const Arguments& arguments);
bool run_gemm(const GemmArguments& arguments);
bool run_check(const CheckArguments& arguments);
bool run_bench(const BenchArguments& arguments);
bool run_tune(const TuneArguments& arguments);
bool run_quantize(const QuantizeArguments& arguments);

inline std::string name_of(Precision precision) {
  return precision == Precision::fast ? "fast" : "exact";
}

/// An [n,k] weight in the named format, with a global scale if the format usually has one.
inline MatrixSpec weight_spec(std::string_view format_name, std::int64_t n, std::int64_t k) {
  const Format format = Format::parse(format_name);
  const MatrixSpec spec = {format, n, k,
                           format.scale == Scale::e4m3 ? RowFactor::multiplies : RowFactor::none};
  spec.validate();
  return spec;
}

}  // namespace nybble::cli
