#include <algorithm>
#include <array>
#include <cctype>
#include <iostream>
#include <set>

#include "commands.hpp"
#include "layers.hpp"
#include "nybble/error.hpp"
#include "nybble/tuning.hpp"

namespace nybble::cli {
namespace {

/// Projections that engines join into one product, by Hugging Face's names and GGUF's.
constexpr std::array<std::array<std::string_view, 3>, 4> kJoined = {{
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"attn_q.", "attn_k.", "attn_v."},
    {"ffn_gate.", "ffn_up."},
}};

/// The N of all the projections that are joined to this one, itself included.
std::int64_t joined_rows(const Checkpoint& checkpoint, const LayerInfo& layer) {
  for (const auto& parts : kJoined) {
    const std::size_t at = layer.name.rfind(parts[0]);
    if (at == std::string::npos) continue;
    std::int64_t rows = 0;
    for (const std::string_view part : parts) {
      if (part.empty()) continue;
      const LayerInfo* other =
          checkpoint.find(std::string(layer.name).replace(at, parts[0].size(), part));
      if (other == nullptr || other->source != layer.source || other->cols != layer.cols)
        return layer.rows;
      rows += other->rows;
    }
    return rows;
  }
  return layer.rows;
}

/// Each kind of weight once.
class Specs {
 public:
  void add(const MatrixSpec& spec) {
    if (std::ranges::count(specs_, spec) == 0) specs_.push_back(spec);
  }

  void add(const Workloads& workloads, WeightShape shape) {
    for (const std::string& format : workloads.formats) add(weight_spec(format, shape.n, shape.k));
  }

  /// Its quantized layers, or else its projections in the formats given. Each alone, and joined.
  void add(const Workloads& workloads, const Checkpoint& checkpoint) {
    const bool has_quantized = has_quantized_layer(checkpoint);
    std::set<std::tuple<std::string, std::string, std::int64_t, std::int64_t>> seen;
    for (const LayerInfo& layer : checkpoint.layers()) {
      const bool wanted = has_quantized ? layer.kind == LayerKind::quantized
                                        : layer.kind == LayerKind::floating && layer.projection;
      if (!wanted || layer.experts != 0) continue;
      // Only loading a layer tells its format, so one block of the model stands for the rest.
      std::string role = layer.name;
      std::erase_if(role, [](unsigned char c) { return std::isdigit(c) != 0; });
      const std::int64_t joined = joined_rows(checkpoint, layer);
      if (!seen.emplace(role, layer.source, joined, layer.cols).second) continue;
      MatrixSpec spec = has_quantized ? checkpoint.load(layer.name).spec() : MatrixSpec{};
      for (const std::int64_t rows : {layer.rows, joined}) {
        spec.rows = rows;
        has_quantized ? add(spec) : add(workloads, {rows, layer.cols});
      }
    }
  }

  [[nodiscard]] const std::vector<MatrixSpec>& all() const { return specs_; }

 private:
  std::vector<MatrixSpec> specs_;
};

std::vector<MatrixSpec> chosen_specs(const TuneArguments& arguments) {
  const Workloads& workloads = arguments.workloads;
  Specs specs;
  if (!arguments.path.empty()) {
    specs.add(workloads, Checkpoint(arguments.path));
    if (specs.all().empty()) {
      throw Error(ErrorKind::invalid_argument,
                  arguments.path + " has no layer to tune; stacked experts are not tuned");
    }
    if (workloads.models.empty() && workloads.shapes.empty()) return specs.all();
  }
  for (const Layer& layer : chosen_layers(workloads, false)) {
    for (const WeightShape shape : layer.shapes) specs.add(workloads, shape);
  }
  return specs.all();
}

Record to_record(const TuningRequest& request, const TuningResult& result) {
  return {{"b", request.b.format.name()},
          {"precision", name_of(request.precision)},
          {"n", request.b.rows},
          {"k", request.b.cols},
          {"m", result.m},
          {"candidates", std::int64_t{result.candidates}},
          {"untuned_kernel", result.untuned.name},
          {"untuned_us", result.untuned.microseconds},
          {"kernel", result.winner.name},
          {"us", result.winner.microseconds},
          {"speedup", result.untuned.microseconds / result.winner.microseconds}};
}

}  // namespace

bool run_tune(const TuneArguments& arguments) {
  const std::vector<MatrixSpec> specs = chosen_specs(arguments);
  const Device device = arguments.device ? *arguments.device : best_device();
  const std::string cache = tuning_cache(device).string();
  const Table table({{"b", "format", Style::text, 16},
                     {"precision", "mode", Style::text, 5},
                     {"n", "N", Style::number, 6},
                     {"k", "K", Style::number, 6},
                     {"m", "M", Style::number, 4},
                     {"candidates", "timed", Style::number, 5},
                     {"untuned_us", "untuned", Style::number, 8},
                     {"us", "us", Style::number, 8},
                     {"speedup", "speedup", Style::ratio},
                     {"kernel", "kernel"}});
  if (!arguments.json) {
    print_labelled("device", describe_device(device));
    print_labelled("cache", cache);
    std::cout << '\n';
    table.print_headings();
  }

  std::vector<Record> points;
  for (const MatrixSpec& spec : specs) {
    for (const Precision precision : arguments.workloads.precisions) {
      const TuningRequest request{spec, chosen_rows(arguments.workloads, false), arguments.a,
                                  precision};
      for (const TuningResult& result : tune(device, request)) {
        points.push_back(to_record(request, result));
        if (!arguments.json) table.print_row(points.back());
      }
    }
  }
  if (arguments.json) {
    print_json({{"device", device.name()},
                {"a", std::string(nybble::name_of(arguments.a))},
                {"cache", cache}},
               {{"points", points}});
  }
  return true;
}

}  // namespace nybble::cli
