// Reads MatMulNBits nodes out of the runtime's graph.

#include "layer.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>

#include "nybble/error.hpp"
#include "nybble/import.hpp"

namespace nybble::onnxruntime {
namespace {

constexpr std::array kInputNames = {"A", "B", "scales", "zero_points", "g_idx", "bias"};
constexpr double kInt8AccuracyLevel = 4;

[[noreturn]] void decline(const std::string& reason) {
  throw Error(ErrorKind::unsupported, reason);
}

bool is_operator(Runtime ort, const OrtNode* node, std::string_view domain, std::string_view type) {
  return ort.get<const char*>(&OrtApi::Node_GetOperatorType, node) == type &&
         ort.get<const char*>(&OrtApi::Node_GetDomain, node) == domain;
}

/// False if a provider that comes before this one has the node.
bool is_free(Runtime ort, const OrtNode* node) {
  const auto* provider = ort.get<const char*>(&OrtApi::Node_GetEpName, node);
  return provider == nullptr || *provider == '\0';
}

/// An optional input that is left out is null.
std::vector<const OrtValueInfo*> inputs_of(Runtime ort, const OrtNode* node) {
  return ort.list<OrtValueInfo>(&OrtApi::Node_GetNumInputs, &OrtApi::Node_GetInputs, node);
}

/// An initializer that the caller may override is not a constant.
std::optional<Tensor> constant_of(Runtime ort, const OrtValueInfo* value) {
  if (!ort.get<bool>(&OrtApi::ValueInfo_IsConstantInitializer, value)) return std::nullopt;
  return ort.tensor(ort.get<const OrtValue*>(&OrtApi::ValueInfo_GetInitializerValue, value));
}

ElementType element_type(const std::string& name, ONNXTensorElementDataType type) {
  switch (type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return ElementType::f32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return ElementType::f16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return ElementType::bf16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return ElementType::u8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return ElementType::i32;
    default: decline("'" + name + "' has ONNX's element type " + std::to_string(type));
  }
}

/// Every input but A, by name.
NamedTensors read_constants(Runtime ort, const OrtNode* product) {
  const auto inputs = inputs_of(ort, product);
  if (inputs.size() > kInputNames.size()) decline("it has inputs after 'bias'");
  // The runtime drops every constant input of a node that we take.
  if (constant_of(ort, inputs[0])) decline("'A' is a constant");
  NamedTensors constants;
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    if (inputs[i] == nullptr) continue;
    const std::string name = kInputNames[i];
    const std::optional<Tensor> tensor = constant_of(ort, inputs[i]);
    if (!tensor) decline("'" + name + "' is not a constant");
    constants[name] = {tensor->data,
                       element_type(name, tensor->type),
                       {tensor->shape.begin(), tensor->shape.end()}};
  }
  return constants;
}

/// All of them: one that a later runtime adds may change the result, and the importer refuses it.
NamedNumbers read_attributes(Runtime ort, const OrtNode* product) {
  NamedNumbers numbers;
  for (const OrtOpAttr* attribute :
       ort.list<OrtOpAttr>(&OrtApi::Node_GetNumAttributes, &OrtApi::Node_GetAttributes, product)) {
    const std::string name = ort.get<const char*>(&OrtApi::OpAttr_GetName, attribute);
    if (ort.get<OrtOpAttrType>(&OrtApi::OpAttr_GetType, attribute) != ORT_OP_ATTR_INT) {
      decline("attribute '" + name + "' is not an integer");
    }
    std::int64_t value = 0;
    std::size_t size = 0;
    ort.check(ort->ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &size));
    numbers[name] = static_cast<double>(value);
  }
  return numbers;
}

/// The node that reads the product's output, if nothing else does.
const OrtNode* only_consumer(Runtime ort, const OrtNode* product) {
  const OrtValueInfo* output =
      ort.list<OrtValueInfo>(&OrtApi::Node_GetNumOutputs, &OrtApi::Node_GetOutputs, product)[0];
  if (ort.get<bool>(&OrtApi::ValueInfo_IsGraphOutput, output) ||
      ort.get<std::size_t>(&OrtApi::ValueInfo_GetValueNumConsumers, output) != 1) {
    return nullptr;
  }
  const OrtNode* consumer = nullptr;
  std::int64_t input_index = 0;
  ort.check(ort->ValueInfo_GetValueConsumers(output, &consumer, &input_index, 1));
  return consumer;
}

std::vector<float> widened_bias(const void* data, DType dtype, std::int64_t size) {
  std::vector<float> bias(size);
  convert({data, dtype, 1, size}, {bias.data(), DType::f32, 1, size});
  return bias;
}

/// A model for the CPU stores its scales as f32, but they often come from bf16 weights. If no
/// value changes, this points them to a bf16 copy in `storage`, so that decoding reads less.
void narrow_scales(NamedTensors& constants, std::vector<std::uint16_t>& storage) {
  TensorView& scales = constants.at("scales");
  const auto zeros = constants.find("zero_points");
  const bool zeros_share_type = zeros != constants.end() && zeros->second.type == scales.type;
  if (scales.type != ElementType::f32 || zeros_share_type) return;

  const std::int64_t size =
      std::reduce(scales.shape.begin(), scales.shape.end(), std::int64_t{1}, std::multiplies());
  const std::span values(static_cast<const float*>(scales.data), size);
  const auto bits = [](float value) { return std::bit_cast<std::uint32_t>(value); };
  if (std::ranges::any_of(values, [&](float value) { return (bits(value) & 0xFFFFU) != 0; }))
    return;
  storage.resize(size);
  std::ranges::transform(values, storage.begin(), [&](float value) { return bits(value) >> 16; });
  scales.data = storage.data();
  scales.type = ElementType::bf16;
}

/// The runtime folds this Add into its own MatMulNBits, but not into a node that we take.
void fold_following_bias(Runtime ort, Layer& layer) {
  const OrtNode* add = only_consumer(ort, layer.nodes[0]);
  if (add == nullptr || !is_operator(ort, add, "", "Add") || !is_free(ort, add)) return;
  const std::int64_t n = layer.weights.rows();
  for (const OrtValueInfo* input : inputs_of(ort, add)) {
    const std::optional<Tensor> addend = constant_of(ort, input);
    if (!addend || !std::ranges::equal(addend->shape, std::array{n})) continue;
    layer.bias = widened_bias(addend->data, layer.dtype, n);
    layer.nodes.push_back(add);
  }
}

}  // namespace

std::vector<const OrtNode*> find_products(Runtime ort, const OrtGraph* graph) {
  auto nodes = ort.list<OrtNode>(&OrtApi::Graph_GetNumNodes, &OrtApi::Graph_GetNodes, graph);
  std::erase_if(nodes, [ort](const OrtNode* node) {
    return !is_operator(ort, node, "com.microsoft", "MatMulNBits") || !is_free(ort, node);
  });
  return nodes;
}

Layer read_layer(Runtime ort, const OrtNode* product, const Context& context) {
  NamedTensors constants = read_constants(ort, product);
  NamedNumbers attributes = read_attributes(ort, product);
  const auto bias = constants.extract("bias");
  const auto level = attributes.extract("accuracy_level");
  const bool fast = !level.empty() && level.mapped() == kInt8AccuracyLevel;

  // The operator's schema gives A, the scales, the bias and the output one type.
  const DType dtype = parse_dtype(name_of(constants.at("scales").type));
  std::vector<std::uint16_t> narrowed;
  narrow_scales(constants, narrowed);
  Layer layer{.nodes = {product},
              .weights = from_tensors("matmul_nbits", constants, attributes, context),
              .bias = {},
              .dtype = dtype,
              .precision = fast ? Precision::fast : Precision::exact};
  if (const int bits = layer.weights.format().bits; bits != 2 && bits != 4 && bits != 8) {
    decline("'bits' is " + std::to_string(bits) + "; the operator has layouts for 2, 4 and 8");
  }

  const std::int64_t n = layer.weights.rows();
  if (bias.empty()) {
    fold_following_bias(ort, layer);
  } else if (bias.mapped().shape == std::vector{n}) {
    layer.bias = widened_bias(bias.mapped().data, layer.dtype, n);
  } else {
    decline("'bias' does not have the shape [N] = [" + std::to_string(n) + "]");
  }
  return layer;
}

}  // namespace nybble::onnxruntime
