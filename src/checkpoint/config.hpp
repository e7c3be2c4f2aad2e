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
  std::set<std::string, std::less<>> targets{};
};

struct QuantizationConfig {
  std::string method;       ///< "gptq", "gptq_v2", "awq", "compressed-tensors"... Empty if none.
  std::string unsupported;  ///< Why no quantized layer can be imported, if so.
  /// A layer's tensors fit only its own scheme, so the config's patterns need not be matched.
  std::vector<Scheme> schemes;
  std::string model_type;

  static QuantizationConfig read(const std::filesystem::path& folder);
};

}  // namespace nybble
