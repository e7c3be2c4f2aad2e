#include "checkpoint/compressed_tensors.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "checkpoint/json.hpp"
#include "format/code_stream.hpp"
#include "format/element.hpp"
#include "support/arithmetic.hpp"

namespace nybble::compressed_tensors {
namespace {

/// The convention's name for a format, or nothing.
std::string_view format_name(const Format& format) {
  if (format == Format::parse("nvfp4")) return "nvfp4-pack-quantized";
  if (format == Format::parse("mxfp4")) return "mxfp4-pack-quantized";
  if (format == Format::parse("mxfp6-e2m3")) return "mxfp6-pack-quantized";
  if (format == Format::parse("mxfp8")) return "mxfp8-quantized";
  if (format.ggml || !is_float(format.scale)) return {};
  if (format.code == Code::e4m3 && (format.scale_rows == 1 || format.group != 0))
    return "float-quantized";
  const bool integers =
      format.code == Code::integer && format.scale_rows == 1 && format.offset <= Offset::zero_point;
  return integers ? "pack-quantized" : "";
}

std::string codes_name(const Format& format) {
  return format.code == Code::e4m3 ? "weight" : "weight_packed";
}

TensorHeader codes_header(const std::string& prefix, const MatrixSpec& spec) {
  ElementType type = spec.format.code == Code::e4m3 ? ElementType::e4m3 : ElementType::u8;
  if (spec.format.code == Code::integer) type = ElementType::i32;
  return TensorHeader::of(
      prefix + codes_name(spec.format), type,
      {spec.rows, ceil_div(spec.cols * spec.format.bits, 8 * std::int64_t{size_of(type)})});
}

/// Words of zero points, each column of which runs down N.
std::vector<std::uint8_t> zeros_packed_down(const QuantizedMatrix& matrix) {
  const Grid zeros(matrix.planes().offsets, matrix.rows());
  const int bits = matrix.format().bits;
  const std::int64_t words = ceil_div(zeros.rows() * bits, 32);
  std::vector<std::uint8_t> column(round_up(zeros.rows(), 32));
  std::vector<std::uint8_t> stream(column.size());
  std::vector<std::uint8_t> packed(4 * words * zeros.cols());
  for (std::int64_t g = 0; g < zeros.cols(); ++g) {
    for (std::int64_t n = 0; n < zeros.rows(); ++n) column[n] = zeros(n, g);
    compress_codes(column, bits, stream);
    for (std::int64_t i = 0; i < words; ++i) {
      store(packed.data(), (i * zeros.cols()) + g, load<std::uint32_t>(stream.data(), i));
    }
  }
  return packed;
}

template <class T>
std::span<const std::uint8_t> bytes_of(const T& value) {
  return {reinterpret_cast<const std::uint8_t*>(&value), sizeof(T)};
}

std::string weights_text(const Format& format) {
  const std::string group = std::to_string(format.group);
  std::string strategy = R"("group","group_size":)" + group;
  if (format.group == 0) strategy = R"("channel")";
  if (format.scale_rows > 1)
    strategy = R"("block","block_structure":)" + to_string({format.scale_rows, format.group});
  if (format.scale == Scale::e8m0) strategy += R"(,"scale_dtype":"torch.uint8")";
  if (format.scale == Scale::e4m3)
    strategy = R"("tensor_group","scale_dtype":"torch.float8_e4m3fn","group_size":)" + group;
  return concat(R"({"dynamic":false,"num_bits":)", format.bits, R"(,"type":)",
                format.code == Code::integer ? R"("int")" : R"("float")", R"(,"symmetric":)",
                format.offset == Offset::none ? "true" : "false", R"(,"strategy":)", strategy, '}');
}

std::string array_text(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names)
    text.append(text.empty() ? "" : ",").append(json_string(name));
  return '[' + text + ']';
}

}  // namespace

void check_format(const Format& format) {
  if (format_name(format).empty()) {
    fail(ErrorKind::unsupported, "compressed-tensors cannot hold ", format.name(),
         "; expected int2 to int6 or int8 (with -g<size> or -zp), nvfp4, mxfp4, mxfp6-e2m3, mxfp8, "
         "fp8 or "
         "fp8-block");
  }
}

QuantizedLayerReport fit_format(const Format& wanted, const LayerInfo& layer, DType dtype) {
  Format format = wanted;
  if (is_float(format.scale)) format.scale = scale_of(dtype);
  if (format.group == 0 || format.scale_rows > 1 || layer.cols % format.group == 0)
    return {layer.name, format, {}};

  const std::string note = concat("groups of ", wanted.group, " do not divide K = ", layer.cols);
  format.group = static_cast<int>(std::gcd(layer.cols, wanted.group));
  if (!is_float(format.scale) || format.group % 16 != 0) return {layer.name, std::nullopt, note};
  return {layer.name, format, note};
}

std::vector<TensorHeader> headers(const std::string& prefix, const MatrixSpec& spec) {
  const Format& format = spec.format;
  ElementType scale_type = format.scale == Scale::e4m3 ? ElementType::e4m3 : ElementType::u8;
  if (is_float(format.scale)) scale_type = static_cast<ElementType>(dtype_of(format.scale));
  std::vector tensors = {codes_header(prefix, spec),
                         TensorHeader::of(prefix + "weight_scale", scale_type,
                                          {ceil_div(spec.rows, format.scale_rows), spec.groups()})};
  if (format.code == Code::integer)
    tensors.push_back(TensorHeader::of(prefix + "weight_shape", ElementType::i64, {2}));
  if (format.offset == Offset::zero_point) {
    tensors.push_back(TensorHeader::of(prefix + "weight_zero_point", ElementType::i32,
                                       {ceil_div(spec.rows * format.bits, 32), spec.groups()}));
  }
  if (format.scale == Scale::e4m3)
    tensors.push_back(TensorHeader::of(prefix + "weight_global_scale", ElementType::f32, {1}));
  return tensors;
}

void write(SafetensorsWriter& writer, const std::string& prefix, const QuantizedMatrix& matrix) {
  const Format& format = matrix.format();
  const Planes& planes = matrix.planes();
  const TensorHeader codes = codes_header(prefix, matrix.spec());
  for (std::int64_t row = 0; row < matrix.rows(); ++row) {
    writer.append(codes.name,
                  Grid(planes.codes, matrix.rows()).row(row).first(codes.bytes / matrix.rows()));
  }
  const std::string scales = prefix + "weight_scale";
  for (std::int64_t row = 0; row < matrix.rows(); row += format.scale_rows) {
    writer.append(scales, Grid(planes.scales, matrix.rows()).row(row));
  }
  if (format.code == Code::integer) {
    writer.append(prefix + "weight_shape", bytes_of(std::array{matrix.rows(), matrix.cols()}));
  }
  if (format.offset == Offset::zero_point)
    writer.append(prefix + "weight_zero_point", zeros_packed_down(matrix));
  // The convention's global scale divides.
  if (format.scale == Scale::e4m3)
    writer.append(prefix + "weight_global_scale", bytes_of(1 / planes.row_factors[0]));
}

std::string config_text(std::span<const QuantizedLayerReport> layers) {
  // A head that shares the embedding's weights has no tensor, but is a linear layer all the same.
  std::vector<std::string> ignored = {"lm_head"};
  std::map<std::string, std::vector<std::string>> names_by_weights;
  std::string name;
  for (const QuantizedLayerReport& layer : layers) {
    if (layer.format) {
      names_by_weights[weights_text(*layer.format)].push_back(layer.name);
      name = json_string(format_name(*layer.format));
    } else if (layer.name != "lm_head") {
      ignored.push_back(layer.name);
    }
  }
  // The largest group takes every linear layer that no other names.
  std::ranges::max_element(names_by_weights, {}, [](const auto& entry) {
    return entry.second.size();
  })->second = {"Linear"};
  std::string groups;
  for (int index = 0; const auto& [weights, names] : names_by_weights) {
    groups += concat(index == 0 ? "" : ",", R"("group_)", index, R"(":{"format":)", name,
                     R"(,"targets":)", array_text(names), R"(,"weights":)", weights, '}');
    ++index;
  }
  return indented_json(
      concat(R"({"quant_method":"compressed-tensors","quantization_status":"compressed","format":)",
             name, R"(,"config_groups":{)", groups, R"(},"ignore":)", array_text(ignored), '}'));
}

}  // namespace nybble::compressed_tensors
