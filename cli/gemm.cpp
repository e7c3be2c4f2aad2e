#include <utility>

#include "commands.hpp"
#include "decoded_error.hpp"
#include "nybble/quantize.hpp"
#include "timing/device_matrix.hpp"

namespace nybble::cli {
namespace {

void print_result(const Record& record, int groups) {
  const auto text = [&](std::string_view key, Style style = Style::number) {
    return text_of(record, key, style);
  };
  print_labelled("product", (groups > 1 ? text("groups") + " of " : "") + text("a") + " [" +
                                text("m") + "," + text("k") + "] x " + text("b") + " [" +
                                text("n") + "," + text("k") + "] -> " + text("d") + ", " +
                                text("precision"));
  if (has_value(record, "quantization_error")) {
    print_labelled("rounding", text("quantization_error", Style::error) +
                                   " of the float weights is lost to the format");
  }
  print_labelled("kernel", text("kernel"));
  print_labelled("error", text("rel_error", Style::error) + " against float64, bound " +
                              text("error_bound", Style::error));
  if (has_value(record, "us")) {
    print_labelled("repeatable", text("repeatable"));
    print_labelled(
        "time", text("us") + " us: " + text("gb_per_s") + " GB/s, " + text("gop_per_s") + " GOP/s");
    print_labelled("ceilings", text("ceiling_gb_per_s") + " GB/s, " + text("ceiling_gop_per_s") +
                                   " GOP/s, as measured here");
    print_labelled("limit", text("limit_us") + " us; nybble runs at " +
                                text("share_of_limit", Style::percent) + " of that speed");
  }
  if (has_value(record, "peer_us")) {
    print_labelled(text("peer"), text("peer_us") + " us; nybble runs at " +
                                     text("speedup", Style::ratio) + " its speed");
  }
  print_labelled("result", text("passed", Style::verdict));
}

}  // namespace

bool run_gemm(const GemmArguments& arguments) {
  const auto [m, n, k] = arguments.shape;
  const MatrixSpec spec = weight_spec(arguments.format, n, k);
  Bench bench = arguments.open_bench();

  std::vector<QuantizedMatrix> group;
  group.reserve(arguments.groups);
  std::optional<double> quantization_error;
  for (int seed = 0; seed < arguments.groups; ++seed) {
    if (!arguments.quantize) {
      group.push_back(random_matrix(spec, seed));
      continue;
    }
    const DeviceMatrix original = DeviceMatrix::gaussian(Device{}, DType::bf16, n, k, ~seed);
    group.push_back(quantize(original.view(), spec.format));
    quantization_error = decoded_error(group.back(), original.view());
  }
  const Measurement measurement =
      bench.measure(bench.prepare(std::move(group)), m, arguments.recipe);

  const Record record = bench.describe(arguments.recipe) +
                        Record{{"b", spec.format.name()},
                               {"precision", name_of(arguments.recipe.precision)},
                               {"m", m},
                               {"n", n},
                               {"k", k},
                               {"groups", arguments.groups},
                               {"quantization_error", optional_value(quantization_error)}} +
                        to_record(measurement);
  if (arguments.json) {
    print_json(record);
  } else {
    print_labelled("device", describe_device(bench.device()));
    print_result(record, arguments.groups);
  }
  return measurement.passed();
}

}  // namespace nybble::cli
