#pragma once

// Small models, written without any of the library's code.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::test {

struct SampleTensor {
  std::string type;  ///< As safetensors names it, or one of a few of GGUF's: "Q4_K".
  std::vector<std::int64_t> shape;
  std::string bytes{};  ///< Repeated to the tensor's size. If empty, a pattern of tame values.
};
using SampleTensors = std::map<std::string, SampleTensor>;

struct SampleModel {
  SampleTensors tensors;
  std::string config{};  ///< The JSON of "quantization_config".
  bool gguf = false;
};

/// One model for each convention, by name. Its layer is "layer", or "layer.weight" in GGUF.
std::map<std::string, SampleModel> sample_models();

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string safetensors_file(const SampleTensors& tensors);
std::string gguf_file(const SampleTensors& tensors, int split_count = 1);

/// A temporary folder, removed with its contents.
class Folder {
 public:
  Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  void write(std::string_view name, std::string_view bytes) const;
  void write(const SampleModel& model) const;

 private:
  std::filesystem::path path_;
};

}  // namespace nybble::test
