#include <algorithm>
#include <random>
#include <utility>

#include "commands.hpp"
#include "decoded_error.hpp"
#include "nybble/quantize.hpp"
#include "timing/device_matrix.hpp"

namespace nybble::cli {
namespace {

/// The shapes and factors of the call's products.
struct Plan {
  std::vector<MatrixSpec> specs;
  std::vector<Member> members;
};

/// What is not given is drawn as in CUTLASS's example 79d for a group, and otherwise is that
/// example's for a block-scaled A, and one token through a layer for floats.
Plan plan_of(const GemmArguments& arguments, const Recipe& recipe, const std::string& format) {
  const bool scaled = recipe.a && recipe.a->format;
  std::mt19937 engine(79);
  const auto size = [&](std::optional<std::int64_t> given, std::int64_t for_floats) {
    const auto drawn = static_cast<std::int64_t>(32 * (1 + (engine() % 64)));
    const std::int64_t usual = scaled ? 1024 : for_floats;
    return given.value_or(arguments.groups ? drawn : usual);
  };
  const auto factor = [&](std::optional<float> given, unsigned least) {
    const auto drawn = static_cast<float>(least + (engine() % 5));
    return given.value_or(arguments.groups ? drawn : static_cast<float>(least));
  };
  Plan plan;
  for (int i = 0; i < arguments.groups.value_or(1); ++i) {
    plan.members.push_back({size(arguments.m, 1), factor(recipe.alpha, 1), factor(recipe.beta, 0)});
    const std::int64_t n = size(arguments.n, 4096);
    plan.specs.push_back(weight_spec(format, n, size(arguments.k, 4096)));
  }
  return plan;
}

void print_result(const Record& record, int groups) {
  const auto text = [&](std::string_view key, Style style = Style::number) {
    return text_of(record, key, style);
  };
  const auto size = [&](std::string_view key) { return has_value(record, key) ? text(key) : "*"; };
  print_labelled("product", (groups > 1 ? text("groups") + " of " : "") + text("a") + " [" +
                                size("m") + "," + size("k") + "] x " + text("b") + " [" +
                                size("n") + "," + size("k") + "] -> " + text("d") + ", " +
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
  // A block-scaled D or A stands for what is not given before it.
  Recipe recipe = arguments.recipe;
  if (!recipe.a && !arguments.format && recipe.d && recipe.d->format) recipe.a = recipe.d;
  const std::string format =
      arguments.format.value_or(recipe.a && recipe.a->format ? recipe.a->name() : kDefaultFormat);
  const Plan plan = plan_of(arguments, recipe, format);
  Bench bench = arguments.open_bench();

  std::vector<QuantizedMatrix> group;
  group.reserve(plan.specs.size());
  std::optional<double> quantization_error;
  for (const MatrixSpec& spec : plan.specs) {
    const std::uint64_t seed = group.size();
    if (!arguments.quantize) {
      // An unpacked B has one global scale, and a device group one for all its members.
      group.push_back(random_matrix(
          recipe.unpacked_b ? MatrixSpec{spec.format, spec.rows, spec.cols} : spec, seed));
      continue;
    }
    const DeviceMatrix original =
        DeviceMatrix::gaussian(Device{}, DType::bf16, spec.rows, spec.cols, ~seed);
    group.push_back(quantize(original.view(), spec.format));
    quantization_error =
        std::max(quantization_error.value_or(0), decoded_error(group.back(), original.view()));
  }
  const Measurement measurement =
      bench.measure(bench.prepare(std::move(group), recipe), plan.members, recipe);

  const auto size = [&](std::optional<std::int64_t> given, std::int64_t first) {
    return given || plan.specs.size() == 1 ? Value(first) : Value();
  };
  const Record record = bench.describe(recipe) +
                        Record{{"b", plan.specs[0].format.name()},
                               {"precision", name_of(recipe.precision)},
                               {"m", size(arguments.m, plan.members[0].m)},
                               {"n", size(arguments.n, plan.specs[0].rows)},
                               {"k", size(arguments.k, plan.specs[0].cols)},
                               {"groups", std::ssize(plan.specs)},
                               {"quantization_error", optional_value(quantization_error)}} +
                        to_record(measurement);
  if (arguments.json) {
    print_json(record);
  } else {
    print_labelled("device", describe_device(bench.device()));
    print_result(record, arguments.groups.value_or(1));
  }
  return measurement.passed();
}

}  // namespace nybble::cli
