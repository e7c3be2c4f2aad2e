// The layers that commands go through: those of known models, given shapes, or a checkpoint's.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "commands.hpp"

namespace nybble::cli {

struct WeightShape {
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// Shapes that are measured together. Those of a model are summed, too.
struct Layer {
  std::string model;
  std::vector<WeightShape> shapes;
};

/// The models whose layers `bench` and `tune` know.
std::vector<std::string> model_names();

/// Both give the device's defaults where nothing is named.
std::vector<Layer> chosen_layers(const Workloads& workloads, bool on_cpu);
std::vector<std::int64_t> chosen_rows(const Workloads& workloads, bool on_cpu);

bool has_quantized_layer(const Checkpoint& checkpoint);

}  // namespace nybble::cli
