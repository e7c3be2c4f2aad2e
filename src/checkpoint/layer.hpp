#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model_files.hpp"
#include "format/import/importer.hpp"
#include "nybble/checkpoint.hpp"

namespace nybble {

/// A layer, and where its values are. With stacked experts, every tensor is a stack.
struct Layer {
  LayerInfo info;
  std::string file;
  std::string convention{};  ///< Of a quantized layer, for its arguments.
  Arguments arguments{};
  std::optional<Tensor> weight{};  ///< Of a float layer.
  bool transposed = false;         ///< The float weight is [K,N].
  std::optional<Tensor> bias{};

  static Layer named(std::string name, std::string file);

  /// "file: layer 'name'", to put before an error.
  [[nodiscard]] std::string place() const { return file + ": layer '" + info.name + "'"; }
  [[nodiscard]] PendingMatrix plan(std::int64_t expert) const;

  /// Checks the arguments against the convention, and takes the shape from them.
  void become_quantized();
  void become_float(const Tensor& tensor);
  void become_unsupported(std::string reason);
};

std::vector<Layer> safetensors_layers(const ModelFiles& model);
std::vector<Layer> gguf_layers(const ModelFiles& model);

/// The layers of either container, in the order of `Checkpoint::layers`.
std::vector<Layer> layers_of(const ModelFiles& model);

}  // namespace nybble
