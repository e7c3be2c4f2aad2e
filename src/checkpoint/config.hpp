#pragma once

// What a Hugging Face folder says about its quantization, from whichever file says it.

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "nybble/import.hpp"

namespace nybble {

/// One way in which the config quantizes layers.
struct Scheme {
  NamedNumbers numbers{};  ///< For the importer.
  bool symmetric = true;
  bool act_order = false;  ///< Only a `g_idx` tells each column's group.
  std::set<std::string, std::less<>> targets{};
};

struct QuantizationConfig {
  std::string method;       ///< "gptq", "gptq_v2", "awq", "compressed-tensors"... Empty if none.
  std::string unsupported;  ///< Why no quantized layer can be imported, if so.
  /// The config's patterns are not matched: a layer's scheme is the one that its tensors fit.
  std::vector<Scheme> schemes;
  std::string model_type;

  static QuantizationConfig read(const std::filesystem::path& folder);
};

}  // namespace nybble
