#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>

#include "commands.hpp"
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

struct WeightShape {
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// Shapes that are measured together. Those of a model are summed, too.
struct Layer {
  std::string model;
  std::vector<WeightShape> shapes;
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

std::vector<Layer> chosen_layers(const BenchArguments& arguments, bool on_cpu) {
  std::vector<Layer> layers;
  layers.reserve(arguments.models.size() + arguments.shapes.size());
  for (const std::string& name : arguments.models) {
    layers.push_back(layer_of(*std::ranges::find(kModels, name, &Model::name)));
  }
  for (const std::string& shape : arguments.shapes) layers.push_back({"", {parse_shape(shape)}});
  if (!layers.empty()) return layers;
  if (on_cpu) return {{"", {{4096, 4096}, {14336, 4096}, {4096, 14336}, {1536, 576}}}};
  return {layer_of(kModels.front())};
}

std::vector<std::int64_t> chosen_rows(const BenchArguments& arguments, bool on_cpu) {
  if (!arguments.rows.empty()) return arguments.rows;
  if (on_cpu) return {1, 4, 16, 64, 512};
  return {1, 8, 16, 32, 64, 128, 256, 512, 2048};
}

Table result_table(bool on_cpu) {
  std::vector<Column> columns = {{"b", "format", Style::text, 12},
                                 {"precision", "mode", Style::text, 5},
                                 {"n", "N", Style::number, 6},
                                 {"k", "K", Style::number, 6},
                                 {"m", "M", Style::number, 4},
                                 {"us", "us", Style::number, 8},
                                 {"limit_us", "limit", Style::number, 8},
                                 {"share_of_limit", "share", Style::percent}};
  if (on_cpu) {
    columns.insert(columns.end(), {{"gb_per_s", "GB/s", Style::number, 6},
                                   {"ceiling_gb_per_s", "of", Style::number, 6},
                                   {"gop_per_s", "GOP/s", Style::number, 7},
                                   {"ceiling_gop_per_s", "of", Style::number, 7}});
  } else {
    columns.insert(columns.end(), {{"peer_us", "peer", Style::number, 8},
                                   {"speedup", "speedup", Style::ratio},
                                   {"unfused_us", "unfused", Style::number, 8}});
  }
  columns.insert(columns.end(), {{"rel_error", "error", Style::error, 7},
                                 {"passed", "check", Style::verdict, 6},
                                 {"kernel", "kernel"}});
  return Table(columns);
}

/// Runs the points, and prints or collects them.
class Sweep {
 public:
  explicit Sweep(const BenchArguments& arguments)
      : arguments_(arguments), bench_(arguments.open_bench()) {}

  bool run() {
    const std::vector<Layer> layers = chosen_layers(arguments_, on_cpu_);
    // A mistake in the last name should not wait for the first measurements.
    for (const std::string& format : arguments_.formats) {
      for (const Layer& layer : layers) {
        for (const auto [n, k] : layer.shapes) weight_spec(format, n, k);
      }
    }
    if (!arguments_.json) print_preamble();
    for (const std::string& format : arguments_.formats) {
      for (const Layer& layer : layers) measure_layer(format, layer);
    }
    if (arguments_.json) {
      print_json(bench_.describe(arguments_.recipe) + Record{{"passed", passed_}},
                 {{"points", points_}, {"layers", sums_}});
    } else if (!on_cpu_) {
      print_labelled("ceilings", text_of(points_.back(), "ceiling_gb_per_s") + " GB/s, " +
                                     text_of(points_.back(), "ceiling_gop_per_s") + " GOP/s");
    }
    return passed_;
  }

 private:
  struct Case {
    Precision precision;
    std::int64_t m;
    std::optional<Measurement> sum;
  };

  void print_preamble() const {
    const Record setting = bench_.describe(arguments_.recipe);
    print_labelled("device", describe_device(bench_.device()));
    print_labelled("types", text_of(setting, "a") + " in, " + text_of(setting, "d") + " out");
    if (has_value(setting, "peer")) print_labelled("peer", text_of(setting, "peer"));
    std::cout << '\n';
    table_.print_headings();
  }

  void measure_layer(const std::string& format, const Layer& layer) {
    std::vector<Case> cases;
    for (const Precision precision : arguments_.precisions) {
      for (const std::int64_t m : chosen_rows(arguments_, on_cpu_)) {
        cases.push_back({precision, m, {}});
      }
    }
    const auto describe = [&](const Case& point) {
      return Record{{"model", layer.model.empty() ? Value() : layer.model},
                    {"b", Format::parse(format).name()},
                    {"precision", name_of(point.precision)},
                    {"m", point.m}};
    };

    for (const auto [n, k] : layer.shapes) {
      const Weights weights =
          bench_.prepare({random_matrix(weight_spec(format, n, k), 0)}, arguments_.recipe);
      for (Case& point : cases) {
        Recipe recipe = arguments_.recipe;
        recipe.precision = point.precision;
        const Measurement measurement = bench_.measure(weights, point.m, recipe);
        passed_ = passed_ && measurement.passed();
        point.sum = point.sum ? *point.sum + measurement : measurement;
        add(points_, describe(point) + Record{{"n", n}, {"k", k}} + to_record(measurement));
      }
    }
    if (layer.model.empty()) return;
    for (Case& point : cases) {
      point.sum->kernel = "sum over a layer of " + layer.model;
      add(sums_, describe(point) + to_record(*point.sum));
    }
    if (!arguments_.json) std::cout << '\n';
  }

  void add(std::vector<Record>& records, const Record& record) const {
    records.push_back(record);
    if (!arguments_.json) table_.print_row(record);
  }

  BenchArguments arguments_;
  Bench bench_;
  bool on_cpu_ = bench_.device() == Device{};
  Table table_ = result_table(on_cpu_);
  std::vector<Record> points_;
  std::vector<Record> sums_;
  bool passed_ = true;
};

}  // namespace

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  names.reserve(kModels.size());
  for (const Model& model : kModels) names.emplace_back(model.name);
  return names;
}

bool run_bench(const BenchArguments& arguments) { return Sweep(arguments).run(); }

}  // namespace nybble::cli
