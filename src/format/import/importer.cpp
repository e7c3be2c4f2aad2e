#include "format/import/importer.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

struct Convention {
  std::string_view name;
  PendingMatrix (*plan)(std::string_view, const Arguments&);
  std::string_view arguments;
};

constexpr std::string_view kGptqArguments =
    "qweight, qzeros, scales, g_idx, bits, group_size, sym, zeros_borrow";

constexpr std::string_view kMxArguments = "codes, scales, swizzled, cols";

constexpr std::array<Convention, 15> kConventions = {{
    {"gptq", plan_gptq, kGptqArguments},
    {"gptq_v2", plan_gptq, kGptqArguments},
    {"awq", plan_awq, "qweight, qzeros, scales, bits, group_size"},
    {"pack-quantized", plan_pack_quantized,
     "weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx, bits, "
     "group_size"},
    {"int8", plan_int8, "codes, scales, zero_points, group_size"},
    {"matmul_nbits", plan_matmul_nbits,
     "B, scales, zero_points, g_idx, K, N, block_size, bits, weight_prepacked"},
    {"bitsandbytes", plan_bitsandbytes,
     "weight, absmax, quant_map, rows, cols, blocksize, nested_absmax, nested_quant_map, "
     "nested_offset, nested_blocksize"},
    {"nvfp4", plan_microscaled, "codes, scales, swizzled, cols, global_scale, global_divisor"},
    {"mxfp4", plan_microscaled, kMxArguments},
    {"mxfp6", plan_microscaled, kMxArguments},
    {"mxfp6-e2m3", plan_microscaled, kMxArguments},
    {"mxfp8", plan_microscaled, kMxArguments},
    {"mxfp8-e5m2", plan_microscaled, kMxArguments},
    {"fp8", plan_fp8, "codes, scales, group_size"},
    {"fp8-block", plan_fp8, "codes, scales, block_rows, block_cols"},
}};

Convention find_convention(std::string_view name) {
  if (is_ggml_convention(name)) return {name, plan_ggml_blocks, "blocks, global_scale"};
  std::string known;
  for (const Convention& convention : kConventions) {
    if (convention.name == name) return convention;
    known += concat(convention.name, ", ");
  }
  fail(ErrorKind::invalid_argument, "unknown convention '", name, "'; expected one of ", known,
       "gguf-mxfp4, gguf-nvfp4, or a GGUF type such as q4_k");
}

}  // namespace

std::optional<Tensor> Arguments::find(std::string_view name) const {
  if (!tensors.contains(name) && !numbers.contains(name)) return std::nullopt;
  return tensor(name);
}

const Tensor& Arguments::tensor(std::string_view name) const {
  const auto found = tensors.find(name);
  require(found != tensors.end(), "'", name,
          numbers.contains(name) ? "' is a number; expected a tensor" : "' is missing");
  return found->second;
}

std::optional<double> Arguments::find_number(std::string_view name) const {
  if (const auto found = numbers.find(name); found != numbers.end()) return found->second;
  const std::optional<Tensor> single = find(name);
  if (!single) return std::nullopt;
  single->expect_shape({1});
  return single->at(0);
}

std::optional<int> Arguments::find_integer(std::string_view name, int least) const {
  const std::optional<double> number = find_number(name);
  if (!number) return std::nullopt;
  require(*number >= least && *number <= kMaxDimension && *number == std::floor(*number), "'", name,
          "' is ", *number, "; expected a whole number from ", least, " to ", kMaxDimension);
  return static_cast<int>(*number);
}

int Arguments::integer(std::string_view name) const {
  const std::optional<int> value = find_integer(name);
  if (!value) fail(ErrorKind::invalid_argument, "'", name, "' is missing");
  return *value;
}

PendingMatrix plan_import(std::string_view convention, const Arguments& arguments) {
  return find_convention(convention).plan(convention, arguments);
}

bool is_bulk(std::string_view tensor_name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_zero_point", "codes",
       "zero_points", "B"});
  return std::ranges::count(kNames, tensor_name) != 0;
}

Arguments checked_arguments(std::string_view convention, const NamedTensors& tensors,
                            const NamedNumbers& numbers) {
  const std::string_view known = find_convention(convention).arguments;
  const auto check_name = [&](const std::string& name) {
    require(concat(' ', known, ',').contains(concat(' ', name, ',')), convention,
            " has no argument '", name, "'; expected ", known);
  };
  Arguments arguments{{}, numbers};
  for (const auto& [name, number] : numbers) check_name(name);
  for (const auto& [name, view] : tensors) {
    check_name(name);
    require(!numbers.contains(name), "'", name, "' is given both as a tensor and as a number");
    arguments.tensors.try_emplace(name, name, view);
  }
  return arguments;
}

QuantizedMatrix from_tensors(std::string_view convention, const NamedTensors& tensors,
                             const NamedNumbers& numbers, const Context& context) {
  const std::string lower = to_lower(convention);
  const PendingMatrix matrix = plan_import(lower, checked_arguments(lower, tensors, numbers));
  return matrix.import({0, matrix.rows, 0, matrix.cols}, context);
}

}  // namespace nybble
