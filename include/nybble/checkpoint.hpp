#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/context.hpp"
#include "nybble/export.h"
#include "nybble/format.hpp"
#include "nybble/quantize.hpp"
#include "nybble/quantized_matrix.hpp"
#include "nybble/rearrange.hpp"
#include "nybble/tensor.hpp"
#include "nybble/view.hpp"

namespace nybble {

enum class LayerKind : std::uint8_t { quantized, floating, unsupported };

/// A weight matrix of a checkpoint. Its strings come from the file: escape them before printing.
struct LayerInfo {
  std::string name;  ///< The module's name, or GGUF's tensor name.
  LayerKind kind = LayerKind::unsupported;
  std::string source;        ///< How the file stores it: "gptq", "q4_k", "bf16".
  std::string reason;        ///< Why it is unsupported.
  std::int64_t rows = 0;     ///< N, or 0 where an unsupported layer does not tell.
  std::int64_t cols = 0;     ///< K
  std::int64_t experts = 0;  ///< How many [N,K] matrices are stacked, or 0 for a plain layer.
  /// By its name, a linear layer inside the model's blocks: no embedding, head or router.
  bool projection = false;
};

/// Float weights, and what keeps them alive.
struct FloatMatrix {
  MatrixView view;
  std::shared_ptr<const void> owner;
};

/// A model on disk. Files are mapped, and a layer is read only when it is asked for. Copies share
/// the mappings, and any number of threads may use one at once.
class NYBBLE_API Checkpoint {
 public:
  /// Opens a Hugging Face folder, a .safetensors file (with the config beside it), or a .gguf file
  /// (with the rest of its split). Throws `ErrorKind::bad_file` if it is damaged or inconsistent.
  explicit Checkpoint(const std::filesystem::path& path);

  /// In order of name, with numbers in order of value.
  [[nodiscard]] std::span<const LayerInfo> layers() const;
  /// Null if there is no layer of that name.
  [[nodiscard]] const LayerInfo* find(std::string_view name) const;

  // In these four, `expert` must be given for stacked experts, and only for them.

  /// Imports a quantized layer.
  [[nodiscard]] QuantizedMatrix load(std::string_view name, std::optional<std::int64_t> expert = {},
                                     const Context& context = {}) const;
  /// Imports one rank's part of it. From safetensors, little more than the shard's own codes are
  /// read, unless the scales are double-quantized.
  [[nodiscard]] QuantizedMatrix load_shard(std::string_view name, const Shard& shard,
                                           std::optional<std::int64_t> expert = {},
                                           const Context& context = {}) const;
  /// A float layer as [N,K]: in place, or a copy where the file has it as [K,N].
  [[nodiscard]] FloatMatrix load_float(std::string_view name,
                                       std::optional<std::int64_t> expert = {}) const;
  /// A layer's bias, or an empty view. It is valid while the checkpoint lives.
  [[nodiscard]] VectorView bias(std::string_view name,
                                std::optional<std::int64_t> expert = {}) const;

  /// Every stored tensor, norms and the parts of quantized layers among them.
  [[nodiscard]] std::vector<std::string> tensor_names() const;
  /// A tensor as it is stored, valid while the checkpoint lives. GGUF's blocks come as bytes.
  [[nodiscard]] TensorView tensor(std::string_view name) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

struct QuantizeProgress {
  std::string_view tensor;  ///< The one just written.
  std::int64_t done = 0;    ///< Bytes of the source.
  std::int64_t total = 0;
};

struct QuantizeCheckpointOptions {
  QuantizeOptions quantize{};
  /// Projections whose names contain one of these stay float.
  std::vector<std::string> keep_float{};
  /// Called on the calling thread after each tensor. It may throw to cancel the job.
  std::function<void(const QuantizeProgress&)> progress{};
};

struct QuantizedLayerReport {
  std::string name;
  std::optional<Format> format;  ///< Empty if the layer stayed float.
  std::string note;              ///< Why it stayed float, or got other groups than were asked for.
};

struct QuantizeReport {
  std::vector<QuantizedLayerReport> layers;
  std::int64_t source_bytes = 0;
  std::int64_t result_bytes = 0;
  std::vector<std::string> left_out;  ///< The source's subfolders that were not copied.
};

/// Writes the float Hugging Face model at `source` as a compressed-tensors checkpoint, one layer
/// at a time. `destination` must be absent or an empty folder, and appears only once complete.
NYBBLE_API QuantizeReport quantize_checkpoint(const std::filesystem::path& source,
                                              const std::filesystem::path& destination,
                                              const Format& format,
                                              const QuantizeCheckpointOptions& options = {});

}  // namespace nybble
