#include "checkpoint/layer.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "support/text.hpp"

namespace nybble {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Sorts "layers.2" before "layers.10".
std::string natural_key(std::string_view name) {
  std::string key;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (is_digit(name[i]) && (i == 0 || !is_digit(name[i - 1]))) {
      const std::size_t digits = name.substr(i).find_first_not_of("0123456789");
      key += static_cast<char>('0' + std::min({digits, name.size() - i, std::size_t{9}}));
    }
    key += name[i];
  }
  return key;
}

bool is_in_numbered_block(std::string_view name) {
  return std::ranges::adjacent_find(name, [](char a, char b) { return a == '.' && is_digit(b); }) !=
         name.end();
}

/// Matrices that are looked up or convolved, heads, and the routers of experts.
bool has_other_role(std::string_view name) {
  constexpr std::array<std::string_view, 12> kWords = {
      "emb",        "wte",      "wpe",         "lm_head",
      "classifier", "norm",     "conv",        "relative_attention_bias",
      "router",     "gate_inp", "expert_gate", ".gate$"};
  const std::string text = to_lower(name) + '$';
  return std::ranges::any_of(kWords, [&](auto word) { return text.contains(word); });
}

}  // namespace

Layer Layer::named(std::string name, std::string file) {
  Layer layer{{}, std::move(file)};
  layer.info.name = std::move(name);
  return layer;
}

PendingMatrix Layer::plan(std::int64_t expert) const {
  if (info.experts == 0) return plan_import(convention, arguments);
  Arguments of_expert = arguments;
  for (auto& [name, tensor] : of_expert.tensors) {
    if (tensor.size() == 1) continue;  // A global scale may serve them all.
    if (tensor.rank() == 0 || tensor.shape().front() != info.experts) {
      fail(ErrorKind::bad_file, "tensor '", tensor.name(), "' has shape ",
           to_string(tensor.shape()), "; expected a stack of ", info.experts, " experts");
    }
    tensor = tensor[expert];
  }
  return plan_import(convention, of_expert);
}

void Layer::become_quantized() {
  const PendingMatrix pending = plan(0);
  info.kind = LayerKind::quantized;
  info.rows = pending.rows;
  info.cols = pending.cols;
}

void Layer::become_float(const Tensor& tensor) {
  weight = tensor;
  info.kind = LayerKind::floating;
  info.source = name_of(tensor.type());
  info.experts = tensor.rank() == 3 ? tensor.shape().front() : 0;
  info.rows = tensor.shape()[tensor.rank() - 2];
  info.cols = tensor.shape().back();
}

void Layer::become_unsupported(std::string reason) {
  info.kind = LayerKind::unsupported;
  info.reason = std::move(reason);
}

std::vector<Layer> layers_of(const ModelFiles& model) {
  std::vector<Layer> found = model.container == ModelFiles::Container::gguf
                                 ? gguf_layers(model)
                                 : safetensors_layers(model);
  const bool has_blocks = std::ranges::any_of(
      found, [](const Layer& layer) { return is_in_numbered_block(layer.info.name); });
  std::map<std::string, Layer> sorted;
  for (Layer& layer : found) {
    LayerInfo& info = layer.info;
    info.projection = info.projection && !has_other_role(info.name) &&
                      is_in_numbered_block(info.name) == has_blocks;
    const auto [entry, added] = sorted.try_emplace(natural_key(info.name), std::move(layer));
    if (!added) fail(ErrorKind::bad_file, entry->second.place(), ": it is stored in two ways");
  }
  found.clear();
  for (auto& [key, layer] : sorted) found.push_back(std::move(layer));
  return found;
}

}  // namespace nybble
