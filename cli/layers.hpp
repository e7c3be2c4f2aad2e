// The shapes of weights that `bench` and `tune` go through.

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

/// Both give the device's defaults where nothing is named.
std::vector<Layer> chosen_layers(const Workloads& workloads, bool on_cpu);
std::vector<std::int64_t> chosen_rows(const Workloads& workloads, bool on_cpu);

}  // namespace nybble::cli
