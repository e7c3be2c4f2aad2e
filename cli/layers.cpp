#include "layers.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "nybble/error.hpp"

namespace nybble::cli {
namespace {

struct Model {
  std::string_view name;
  std::int64_t hidden;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_size;
  std::int64_t intermediate;
};

constexpr std::array kModels = {
    Model{"llama-3-8b", 4096, 32, 8, 128, 14336},
    Model{"llama-3-70b", 8192, 64, 8, 128, 28672},
    Model{"qwen2.5-7b", 3584, 28, 4, 128, 18944},
    Model{"gemma-2-9b", 3584, 16, 8, 256, 14336},
    Model{"phi-3-mini", 3072, 32, 32, 96, 8192},
    Model{"mistral-nemo-12b", 5120, 32, 8, 128, 14336},
    Model{"smollm2-135m", 576, 9, 3, 64, 1536},
};

/// A transformer block's four products, with Q, K and V fused, and gate and up.
Layer layer_of(const Model& model) {
  return {std::string(model.name),
          {{(model.heads + 2 * model.kv_heads) * model.head_size, model.hidden},
           {model.hidden, model.heads * model.head_size},
           {2 * model.intermediate, model.hidden},
           {model.hidden, model.intermediate}}};
}

WeightShape parse_shape(std::string_view text) {
  const auto read = [](std::string_view digits, std::int64_t& number) {
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return error == std::errc{} && end == digits.data() + digits.size();
  };
  const std::size_t cross = text.find_first_of("xX");
  WeightShape shape;
  if (cross == std::string_view::npos || !read(text.substr(0, cross), shape.n) ||
      !read(text.substr(cross + 1), shape.k)) {
    throw Error(ErrorKind::invalid_argument,
                "--shapes has '" + std::string(text) + "'; expected NxK, such as 14336x4096");
  }
  return shape;
}

}  // namespace

std::vector<Layer> chosen_layers(const Workloads& workloads, bool on_cpu) {
  std::vector<Layer> layers;
  layers.reserve(workloads.models.size() + workloads.shapes.size());
  for (const std::string& name : workloads.models) {
    layers.push_back(layer_of(*std::ranges::find(kModels, name, &Model::name)));
  }
  for (const std::string& shape : workloads.shapes) layers.push_back({"", {parse_shape(shape)}});
  if (!layers.empty()) return layers;
  if (on_cpu) return {{"", {{4096, 4096}, {14336, 4096}, {4096, 14336}, {1536, 576}}}};
  return {layer_of(kModels.front())};
}

std::vector<std::int64_t> chosen_rows(const Workloads& workloads, bool on_cpu) {
  if (!workloads.rows.empty()) return workloads.rows;
  if (on_cpu) return {1, 4, 16, 64, 512};
  return {1, 8, 16, 32, 64, 128, 256, 512, 2048};
}

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  names.reserve(kModels.size());
  for (const Model& model : kModels) names.emplace_back(model.name);
  return names;
}

bool has_quantized_layer(const Checkpoint& checkpoint) {
  return std::ranges::count(checkpoint.layers(), LayerKind::quantized, &LayerInfo::kind) != 0;
}

}  // namespace nybble::cli
