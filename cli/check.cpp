#include <algorithm>
#include <iostream>
#include <utility>

#include "commands.hpp"
#include "decoded_error.hpp"
#include "layers.hpp"
#include "npy.hpp"
#include "nybble/checkpoint.hpp"
#include "nybble/error.hpp"

namespace nybble::cli {
namespace {

/// The layers to report on: quantized and unsupported ones, and float ones if those are wanted.
std::vector<LayerInfo> layers_to_check(const Checkpoint& checkpoint,
                                       const CheckArguments& arguments) {
  std::vector<LayerInfo> layers(checkpoint.layers().begin(), checkpoint.layers().end());
  const auto is_float = [](const LayerInfo& layer) { return layer.kind == LayerKind::floating; };
  if (has_quantized_layer(checkpoint) && !arguments.format) std::erase_if(layers, is_float);
  std::erase_if(layers,
                [&](const LayerInfo& layer) { return !layer.name.contains(arguments.layer); });
  // Embeddings and heads usually stay float, so they are quantized only if nothing else is there.
  if (std::ranges::any_of(layers, &LayerInfo::projection)) {
    std::erase_if(layers,
                  [&](const LayerInfo& layer) { return is_float(layer) && !layer.projection; });
  }

  if (layers.empty()) {
    throw Error(ErrorKind::invalid_argument,
                arguments.path + " has no layer to check" +
                    (arguments.layer.empty() ? "" : " whose name holds '" + arguments.layer + "'"));
  }
  if (std::ranges::count(layers, LayerKind::unsupported, &LayerInfo::kind) == std::ssize(layers)) {
    throw Error(ErrorKind::unsupported, arguments.path + " has no supported layer; " +
                                            layers[0].name + ": " + layers[0].reason);
  }
  if (!arguments.expected.empty() && (layers.size() != 1 || layers[0].experts != 0)) {
    throw Error(ErrorKind::invalid_argument, "--expected describes one matrix, but " +
                                                 arguments.path +
                                                 " has several; choose a plain layer with --layer");
  }
  return layers;
}

Table layer_table(const std::vector<LayerInfo>& layers) {
  std::size_t name_width = 0;
  for (const LayerInfo& layer : layers) name_width = std::max(name_width, layer.name.size());
  std::vector<Column> columns = {
      {"name", "layer", Style::text, static_cast<int>(std::min<std::size_t>(name_width, 80))},
      {"source", "stored", Style::text, 6},
      {"format", "format", Style::text, 16},
      {"n", "N", Style::number, 6},
      {"k", "K", Style::number, 6}};
  if (std::ranges::count(layers, LayerKind::floating, &LayerInfo::kind) != 0) {
    columns.push_back({"quantization_error", "rounding", Style::error});
  }
  columns.insert(columns.end(), {{"rel_error", "error", Style::error, 7},
                                 {"us", "us", Style::number, 8},
                                 {"share_of_limit", "share", Style::percent},
                                 {"passed", "check", Style::verdict, 6},
                                 {"kernel", "kernel"}});
  return Table(columns);
}

class LayerChecker {
 public:
  LayerChecker(Checkpoint checkpoint, const CheckArguments& arguments)
      : checkpoint_(std::move(checkpoint)),
        arguments_(arguments),
        timer_(arguments.open_bench()),
        verifier_(timer_.device(), {.samples = 0}) {}

  [[nodiscard]] const Bench& bench() const { return timer_; }
  [[nodiscard]] bool passed() const { return passed_; }
  [[nodiscard]] bool equals_expected() const { return equals_expected_; }

  /// Of stacked experts, every one is checked, and the record gives the worst errors.
  Record check(const LayerInfo& layer) {
    Record record = {{"name", layer.name}, {"source", layer.source}};
    if (layer.kind == LayerKind::unsupported) return record + Record{{"reason", layer.reason}};

    Result worst = check_matrix(layer, layer.experts != 0 ? std::optional(0) : std::nullopt);
    for (std::int64_t expert = 1; expert < layer.experts; ++expert) {
      const Result next = check_matrix(layer, expert);
      worst.measurement.error = std::max(worst.measurement.error, next.measurement.error);
      worst.quantization_error = std::max(worst.quantization_error, next.quantization_error);
    }
    const bool passed = worst.measurement.passed() && worst.expected_error.value_or(0) == 0;
    passed_ = passed_ && passed;
    Record measured = to_record(worst.measurement);
    std::ranges::find(measured, "passed", &Field::key)->value = passed;
    return record +
           Record{{"format", worst.format.name()},
                  {"n", layer.rows},
                  {"k", layer.cols},
                  {"experts", layer.experts},
                  {"quantization_error", optional_value(worst.quantization_error)},
                  {"expected_error", optional_value(worst.expected_error)}} +
           measured;
  }

 private:
  struct Result {
    Format format;
    Measurement measurement;
    std::optional<double> quantization_error;
    std::optional<double> expected_error;
  };

  Result check_matrix(const LayerInfo& layer, std::optional<std::int64_t> expert) {
    Result result;
    const QuantizedMatrix matrix = [&] {
      if (layer.kind == LayerKind::quantized) return checkpoint_.load(layer.name, expert);
      const FloatMatrix original = checkpoint_.load_float(layer.name, expert);
      QuantizedMatrix rounded = quantize_layer(layer, original.view);
      result.quantization_error = decoded_error(rounded, original.view);
      return rounded;
    }();
    if (!arguments_.expected.empty()) {
      const auto expected = read_npy_matrix(arguments_.expected, matrix.rows(), matrix.cols());
      result.expected_error =
          decoded_error(matrix, {expected.data(), DType::f32, matrix.rows(), matrix.cols()});
      equals_expected_ = result.expected_error == 0;
    }
    result.format = matrix.format();
    result.measurement = measure(matrix);
    return result;
  }

  [[nodiscard]] QuantizedMatrix quantize_layer(const LayerInfo& layer, MatrixView weights) const {
    try {
      return quantize(weights, arguments_.format.value_or(Format::parse(kDefaultFormat)));
    } catch (const Error& error) {
      throw Error(error.kind(), layer.name + ": " + error.what());
    }
  }

  /// Speed depends on the spec alone, so only the first layer of each is timed.
  Measurement measure(const QuantizedMatrix& matrix) {
    const auto known = std::ranges::find(timings_, matrix.spec(), &KnownTiming::first);
    const bool is_new = known == timings_.end();
    Bench& bench = is_new ? timer_ : verifier_;
    Measurement measurement =
        bench.measure(bench.prepare({matrix}), arguments_.m, arguments_.recipe);
    if (is_new) {
      timings_.emplace_back(matrix.spec(), measurement.timing);
    } else {
      measurement.timing = known->second;
    }
    return measurement;
  }

  using KnownTiming = std::pair<MatrixSpec, std::optional<Timing>>;

  Checkpoint checkpoint_;
  CheckArguments arguments_;
  Bench timer_;
  Bench verifier_;
  std::vector<KnownTiming> timings_;
  bool passed_ = true;
  bool equals_expected_ = false;
};

}  // namespace

bool run_check(const CheckArguments& arguments) {
  const Checkpoint checkpoint(arguments.path);
  const std::vector<LayerInfo> layers = layers_to_check(checkpoint, arguments);
  LayerChecker checker(checkpoint, arguments);
  const Record setting =
      checker.bench().describe(arguments.recipe) +
      Record{{"precision", name_of(arguments.recipe.precision)}, {"m", arguments.m}};
  const Table table = layer_table(layers);
  if (!arguments.json) {
    print_labelled("device", describe_device(checker.bench().device()));
    print_labelled("input", text_of(setting, "a") + ", M=" + text_of(setting, "m") + ", " +
                                text_of(setting, "precision"));
    std::cout << '\n';
    table.print_headings();
  }

  std::vector<Record> checked;
  std::vector<Record> unsupported;
  for (const LayerInfo& layer : layers) {
    const Record record = checker.check(layer);
    (layer.kind == LayerKind::unsupported ? unsupported : checked).push_back(record);
    if (!arguments.json && layer.kind != LayerKind::unsupported) table.print_row(record);
  }

  const Record verdict = {{"passed", checker.passed()}};
  if (arguments.json) {
    print_json(setting + verdict, {{"layers", checked}, {"unsupported", unsupported}});
    return checker.passed();
  }
  std::cout << '\n';
  for (const Record& layer : unsupported) {
    print_labelled("unsupported", text_of(layer, "name") + ": " + text_of(layer, "reason"));
  }
  if (checker.equals_expected()) {
    print_labelled("decoded", "equals " + printable(arguments.expected));
  } else if (!arguments.expected.empty()) {
    print_labelled("decoded", "differs from " + printable(arguments.expected) + " by " +
                                  text_of(checked[0], "expected_error", Style::error));
  }
  print_labelled("result", text_of(verdict, "passed", Style::verdict) + ", " +
                               std::to_string(checked.size()) + " of " +
                               std::to_string(layers.size()) + " layers checked");
  return checker.passed();
}

}  // namespace nybble::cli
