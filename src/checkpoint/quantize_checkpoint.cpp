#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <random>
#include <utility>

#include "checkpoint/compressed_tensors.hpp"
#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/layer.hpp"
#include "checkpoint/safetensors.hpp"
#include "format/global_scale.hpp"
#include "nybble/checkpoint.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// A hidden folder, whose files reach the destination only once all are complete.
class Staging {
 public:
  explicit Staging(const fs::path& destination)
      : destination_(fs::weakly_canonical(fs::absolute(destination))),
        existed_(fs::exists(destination_)) {
    if (!destination_.has_filename()) destination_ = destination_.parent_path();
    require(!existed_ || (fs::is_directory(destination_) && fs::is_empty(destination_)),
            destination.string(), " exists; expected a new or empty folder");
    // A folder that exists may be a mount point or someone's working folder, so it is not replaced.
    folder_ = (existed_ ? destination_ : destination_.parent_path()) /
              concat(".nybble-partial-", std::to_string(std::random_device()()));
    require(fs::create_directories(folder_), folder_.string(), " exists");
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  [[nodiscard]] const fs::path& folder() const { return folder_; }

  void write_text(std::string_view name, std::string_view text) const {
    std::ofstream file(folder_ / name, std::ios::binary);
    expect((file << text).flush().good(), (folder_ / name).string(), ": cannot be written");
  }

  void publish() const {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder_)) {
      if (entry.is_regular_file()) os::flush_to_disk(entry);
    }
    if (existed_) {
      const std::vector<fs::path> files(fs::directory_iterator(folder_), fs::directory_iterator{});
      for (const fs::path& file : files) fs::rename(file, destination_ / file.filename());
    } else {
      fs::rename(folder_, destination_);
    }
  }

 private:
  fs::path destination_;
  bool existed_;
  fs::path folder_;
};

/// A weight to quantize.
struct Job {
  const Layer* layer;
  MatrixView weights;
  Format format;
  std::string prefix;
};
using Jobs = std::map<std::string, Job, std::less<>>;  ///< By the name of the weight's tensor.

QuantizedLayerReport choose_format(const Layer& layer, const Format& format,
                                   const QuantizeCheckpointOptions& options) {
  const LayerInfo& info = layer.info;
  const auto names_it = [&](const std::string& part) { return info.name.contains(part); };
  if (!layer.weight) return {info.name, std::nullopt, info.reason};
  if (!info.projection) return {info.name, std::nullopt, "not a projection"};
  if (std::ranges::any_of(options.keep_float, names_it))
    return {info.name, std::nullopt, "as asked"};
  if (layer.transposed) {
    fail(ErrorKind::unsupported, layer.place(),
         ": this is a Conv1D module, as GPT-2 has; compressed-tensors holds only linear layers");
  }
  return compressed_tensors::fit_format(format, info, layer.weight->dtype());
}

void check_source(const ModelFiles& model, std::span<const Layer> layers, const fs::path& source,
                  const QuantizeCheckpointOptions& options) {
  if (model.container != ModelFiles::Container::safetensors) {
    fail(ErrorKind::unsupported, source.string(),
         " is a GGUF model; expected a float model in safetensors");
  }
  require(!model.lone_shard, source.string(), " is one shard of a model; expected its folder");
  const std::string method = QuantizationConfig::read(model.folder).method;
  require(method.empty(), source.string(), " is already quantized, by ", method,
          "; expected a float model");
  for (const Layer& layer : layers) {
    require(layer.info.kind != LayerKind::quantized, layer.place(),
            " is already quantized; expected a float model");
  }
  for (const std::string& part : options.keep_float) {
    require(std::ranges::any_of(
                layers, [&](const Layer& layer) { return layer.info.name.contains(part); }) ||
                part == "lm_head",
            "'", part, "' is to stay float, but no layer's name contains it");
  }
}

/// Engines fuse these projections, and then keep one global scale for them.
std::vector<MatrixView> fused_with(const Job& job, const Jobs& jobs) {
  const std::array<std::vector<std::string_view>, 4> fused = {{{"q_proj.", "k_proj.", "v_proj."},
                                                               {"gate_proj.", "up_proj."},
                                                               {"q_a_proj.", "kv_a_proj_with_mqa."},
                                                               {"w1.", "w3."}}};
  const std::string parent = job.prefix.substr(0, job.layer->info.name.rfind('.') + 1);
  for (const auto& siblings : fused) {
    if (std::ranges::count(siblings, job.prefix.substr(parent.size())) == 0) continue;
    std::vector<MatrixView> matrices;
    for (const std::string_view sibling : siblings) {
      const auto found = jobs.find(concat(parent, sibling, "weight"));
      if (found != jobs.end()) matrices.push_back(found->second.weights);
    }
    return matrices;
  }
  return {job.weights};
}

void write_quantized(SafetensorsWriter& writer, const Job& job, const Jobs& jobs,
                     QuantizeOptions options) {
  const QuantizedMatrix matrix = within(job.layer->place(), [&] {
    if (job.format.scale == Scale::e4m3 && !options.global_scale) {
      options.global_scale =
          default_global_scale(fused_with(job, jobs), job.format, options.context);
    }
    return quantize(job.weights, job.format, options);
  });
  compressed_tensors::write(writer, job.prefix, matrix);
}

std::vector<TensorHeader> headers_of(const StoredTensor& stored, const Jobs& jobs) {
  const Tensor& tensor = stored.tensor;
  const auto found = jobs.find(tensor.name());
  if (found == jobs.end())
    return {{tensor.name(), stored.type_name, stored.shape, std::ssize(tensor.bytes())}};
  const Job& job = found->second;
  return compressed_tensors::headers(job.prefix, {job.format, job.weights.rows, job.weights.cols});
}

/// Writes one shard for each of the source's, and their index.
void write_shards(const ModelFiles& model, const Jobs& jobs, const Staging& staging,
                  const QuantizeCheckpointOptions& options, QuantizeReport& report) {
  const int count = static_cast<int>(model.files.size());
  std::vector<std::vector<const StoredTensor*>> shards(count);
  for (const auto& [name, stored] : model.tensors) {
    shards[stored.file].push_back(&stored);
    report.source_bytes += std::ssize(stored.tensor.bytes());
  }
  ShardIndex index;
  QuantizeProgress progress{{}, 0, report.source_bytes};
  for (int shard = 0; shard < count; ++shard) {
    const std::string file = count == 1
                                 ? "model.safetensors"
                                 : shard_file_name("model", shard + 1, count, ".safetensors");
    std::vector<TensorHeader> headers;
    for (const StoredTensor* stored : shards[shard]) {
      for (const TensorHeader& header : headers_of(*stored, jobs)) {
        index[header.name] = file;
        report.result_bytes += headers.emplace_back(header).bytes;
      }
    }
    SafetensorsWriter writer(staging.folder() / file, std::move(headers));
    for (const StoredTensor* stored : shards[shard]) {
      const Tensor& tensor = stored->tensor;
      if (const auto job = jobs.find(tensor.name()); job != jobs.end()) {
        write_quantized(writer, job->second, jobs, options.quantize);
      } else {
        writer.append(tensor.name(), tensor.bytes());
      }
      for (const MappedFile& mapped : model.files) os::release_pages(mapped.mapping.bytes);
      progress.tensor = tensor.name();
      progress.done += std::ssize(tensor.bytes());
      if (options.progress) options.progress(progress);
    }
    writer.finish();
  }
  if (count > 1) staging.write_text(kIndexFileName, index_text(index, report.result_bytes));
}

/// The source's config with one more member. The rest of its text is kept as it is.
std::string extended_config(const fs::path& path, std::string_view quantization) {
  std::string text = fs::exists(path) ? std::string(as_text(os::map_file(path).bytes)) : "{}";
  text.erase(text.rfind('}'));
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  text.erase(0, text.find('{'));
  text += text.size() == 1 ? "\n" : ",\n";
  text += R"(  "quantization_config": )";
  for (const char c : quantization) text += c == '\n' ? "\n  " : std::string(1, c);
  return text + "\n}\n";
}

bool holds_weights(const fs::path& file) {
  constexpr std::array<std::string_view, 13> kEndings = {
      ".safetensors", ".index.json", ".bin",  ".pt",        ".pth", ".ckpt",  ".gguf",
      ".h5",          ".msgpack",    ".onnx", ".onnx_data", ".ot",  ".tflite"};
  return std::ranges::any_of(kEndings, [&](auto ending) { return has_ending(file, ending); });
}

/// Copies a folder of plain files, such as chat templates. False if it holds weights, or is a link.
bool copy_subfolder(const fs::directory_entry& folder, const Staging& staging) {
  const auto is_plain = [](const fs::directory_entry& entry) {
    return entry.is_directory() ? !entry.is_symlink()
                                : entry.is_regular_file() && !holds_weights(entry);
  };
  if (!is_plain(folder) || !std::ranges::all_of(fs::recursive_directory_iterator(folder), is_plain))
    return false;
  fs::copy(folder, staging.folder() / folder.path().filename(), fs::copy_options::recursive);
  return true;
}

/// The tokenizer, the licence and so on: all but the config and weights in any form.
void copy_side_files(const fs::path& folder, const Staging& staging, QuantizeReport& report) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (to_lower(name) == "config.json" || name.starts_with('.')) continue;
    if (entry.is_regular_file() && !holds_weights(entry)) {
      fs::copy_file(entry, staging.folder() / name);
    } else if (entry.is_directory() && !fs::equivalent(entry, staging.folder().parent_path()) &&
               !copy_subfolder(entry, staging)) {
      report.left_out.push_back(name);
    }
  }
  std::ranges::sort(report.left_out);
}

}  // namespace

QuantizeReport quantize_checkpoint(const fs::path& source, const fs::path& destination,
                                   const Format& format,
                                   const QuantizeCheckpointOptions& options) try {
  compressed_tensors::check_format(format);
  const float sample = 0;
  quantize({&sample, DType::f32, 1, 1}, format, options.quantize);  // Checks the options.
  const ModelFiles model = ModelFiles::open(source);
  const std::vector<Layer> layers = layers_of(model);
  check_source(model, layers, source, options);

  QuantizeReport report;
  Jobs jobs;
  for (const Layer& layer : layers) {
    const QuantizedLayerReport& chosen =
        report.layers.emplace_back(choose_format(layer, format, options));
    if (!chosen.format || !layer.weight) continue;
    const Tensor& weight = *layer.weight;
    jobs[weight.name()] = {&layer,
                           {weight.view().data, weight.dtype(), weight.rows(), weight.cols()},
                           *chosen.format,
                           weight.name().substr(0, weight.name().rfind("weight"))};
  }
  require(!jobs.empty(), source.string(), " has no projection that can be quantized to ",
          format.name());

  const Staging staging(destination);
  write_shards(model, jobs, staging, options, report);
  staging.write_text("config.json",
                     extended_config(in_any_case(model.folder / "config.json"),
                                     compressed_tensors::config_text(report.layers)));
  if (fs::is_directory(source)) copy_side_files(source, staging, report);
  staging.publish();
  return report;
} catch (const fs::filesystem_error& error) {
  fail(ErrorKind::bad_file, error.path1().string(), ": ", error.code().message());
}

}  // namespace nybble
