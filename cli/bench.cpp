#include <iostream>

#include "commands.hpp"
#include "layers.hpp"

namespace nybble::cli {
namespace {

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
    const std::vector<Layer> layers = chosen_layers(arguments_.workloads, on_cpu_);
    // A mistake in the last name should not wait for the first measurements.
    for (const std::string& format : arguments_.workloads.formats) {
      for (const Layer& layer : layers) {
        for (const auto [n, k] : layer.shapes) weight_spec(format, n, k);
      }
    }
    if (!arguments_.json) print_preamble();
    for (const std::string& format : arguments_.workloads.formats) {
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
    for (const Precision precision : arguments_.workloads.precisions) {
      for (const std::int64_t m : chosen_rows(arguments_.workloads, on_cpu_)) {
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

bool run_bench(const BenchArguments& arguments) { return Sweep(arguments).run(); }

}  // namespace nybble::cli
