// Finds the layers among a safetensors model's tensors, and the convention of each.

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <map>
#include <utility>

#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/layer.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

/// A tensor with one of these names shows that its module is a layer.
constexpr std::array<std::string_view, 7> kLayerParts = {
    "weight", "qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv", "blocks"};

constexpr std::string_view kStackedExperts =
    "the file does not tell whether these stacked experts are [N,K] or [K,N]";

/// A convolution's weight has three dimensions too, of which the last is its short window.
bool is_stack_of_matrices(const Tensor& weight) {
  constexpr std::int64_t kLongestWindow = 31;
  const std::string name = to_lower(weight.name());
  return weight.rank() == 3 && weight.size() != 0 && !name.contains("conv") &&
         (name.contains("expert") || weight.shape().back() > kLongestWindow);
}

/// Writers create a `g_idx` full of 0 or -1.
bool is_unset(const Tensor& g_idx) { return g_idx.holds_only(0) || g_idx.holds_only(-1); }

/// Throws unless two schemes that both fit a layer's tensors decode them alike.
void expect_same_weights(const Layer& first, const Layer& second) {
  const auto compare = [&](const char* name, std::int64_t whole) {
    const auto value_in = [&](const Layer& layer) -> std::int64_t {
      const std::optional<int> value = layer.arguments.find_integer(name, -1);
      if (!value) return 0;
      return *value <= 0 ? whole : std::min<std::int64_t>(*value, whole);
    };
    const std::int64_t one = value_in(first);
    const std::int64_t other = value_in(second);
    if (one == other || one == 0 || other == 0) return;
    fail(ErrorKind::unsupported, "its tensors fit schemes with ", name, " ", one, " and ", other,
         "; expected a config that names the layer, since patterns are not matched");
  };
  if (first.convention == "pack-quantized") compare("bits", 8);
  if (first.convention == "fp8-block") {
    compare("block_rows", first.info.rows);
    compare("block_cols", first.info.cols);
    return;
  }
  for (const char* name : {"g_idx", "weight_g_idx"}) {
    if (const auto g_idx = first.arguments.find(name); g_idx && !is_unset(*g_idx)) return;
  }
  compare("group_size", first.info.cols);
}

/// Describes the layer whose tensors' names begin with `prefix`.
class LayerReader {
 public:
  LayerReader(const ModelFiles& model, const QuantizationConfig& config, std::string prefix,
              Layer& layer)
      : model_(model), config_(config), prefix_(std::move(prefix)), layer_(layer) {}

  /// False if the module turns out to hold no matrix.
  bool read() {
    if (has("bias")) layer_.bias = part("bias");
    if (has("blocks") && find("blocks")->tensor.type() == ElementType::u8) {
      read_mxfp4_experts();
    } else if (has("qweight") || has("qzeros")) {
      read_gptq_or_awq();
    } else if (has("weight.absmax")) {
      read_bitsandbytes();
    } else if (has("weight_packed")) {
      read_packed();
    } else if (has("weight") || !has("blocks")) {
      return read_weight();
    } else {
      return false;
    }
    return true;
  }

 private:
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] const StoredTensor* find(std::string_view name) const {
    return model_.find(prefix_ + std::string(name));
  }
  [[nodiscard]] const Tensor& part(std::string_view name) const {
    const StoredTensor* stored = find(name);
    if (stored == nullptr) {
      fail(model_.lone_shard ? ErrorKind::unsupported : ErrorKind::bad_file, "tensor '", prefix_,
           name,
           model_.lone_shard ? "' is not in this shard; open the whole folder" : "' is missing");
    }
    if (stored->opaque)
      fail(ErrorKind::unsupported, "tensors of type ", stored->type_name, " are not supported");
    return stored->tensor;
  }
  void take(const std::string& argument, std::string_view name) {
    layer_.arguments.tensors.insert_or_assign(argument, part(name));
  }
  void take(const std::string& name) { take(name, name); }
  void take_if_present(const std::string& argument, std::string_view name) {
    if (has(name)) take(argument, name);
  }

  /// Names the layer's source, and gives up if the config rules it out.
  void begin(std::string_view source, bool needs_config = false) {
    layer_.info.source = config_.unsupported.empty() ? source : config_.method;
    if (!config_.unsupported.empty()) fail(ErrorKind::unsupported, config_.unsupported);
    if (needs_config && config_.schemes.empty()) {
      fail(ErrorKind::unsupported, "no quantization config beside the file says how it is packed; ",
           "expected one in config.json or quantize_config.json");
    }
    if (has("pre_quant_scale")) {
      fail(ErrorKind::unsupported, "its activations must first be multiplied by 'pre_quant_scale'");
    }
  }

  void finish(std::string_view convention) {
    layer_.convention = convention;
    layer_.become_quantized();
    if (layer_.bias)
      layer_.bias->expect_shape({std::max<std::int64_t>(layer_.info.experts, 1), layer_.info.rows});
  }

  /// Has `read` try the schemes that name the layer, or else all, and keeps the first that fits.
  template <class Read>
  void with_fitting_scheme(const Read& read) {
    if (config_.schemes.empty()) {
      read(Scheme{});
      return;
    }
    const auto names_it = [&](const Scheme& scheme) {
      return scheme.targets.contains(layer_.info.name);
    };
    const bool named = std::ranges::any_of(config_.schemes, names_it);
    std::vector<Layer> readings;
    std::exception_ptr first_failure;
    for (const Scheme& scheme : config_.schemes) {
      if (names_it(scheme) != named) continue;
      try {
        layer_.arguments = {{}, scheme.numbers};
        read(scheme);
        readings.push_back(layer_);
      } catch (const Error& error) {
        // A scheme that fits but is not supported says more than those that do not fit.
        if (!first_failure || error.kind() == ErrorKind::unsupported)
          first_failure = std::current_exception();
      }
    }
    if (readings.empty()) std::rethrow_exception(first_failure);
    for (const Layer& other : readings) expect_same_weights(readings.front(), other);
    layer_ = std::move(readings.front());
  }

  /// Reading reordered groups as consecutive ones would give most columns the wrong scale.
  void expect_order(const Scheme& scheme, std::string_view g_idx, std::int64_t groups) const {
    if (!scheme.act_order || groups == 1) return;
    if (!has(g_idx) && !model_.lone_shard) {
      fail(ErrorKind::bad_file, "tensor '", prefix_, g_idx,
           "' is missing, but the config says act-order");
    }
    expect(!is_unset(part(g_idx)), "tensor '", prefix_, g_idx,
           "' is unset, but the config says act-order; expected the group of each column");
  }

  void refuse_act_order(const Scheme& scheme = {}) const {
    if (scheme.act_order || (has("weight_g_idx") && !is_unset(part("weight_g_idx"))))
      fail(ErrorKind::unsupported, "act-order is supported only with packed integers");
  }

  void refuse_zero_points() const {
    if (has("weight_zero_point") &&
        std::ranges::any_of(part("weight_zero_point").bytes(), std::identity()))
      fail(ErrorKind::unsupported, "float codes with zero points are not supported");
  }

  void read_mxfp4_experts() {
    begin("mxfp4");
    take("codes", "blocks");
    take("scales");
    if (part("blocks").rank() == 4) layer_.info.experts = part("blocks").shape().front();
    // gpt-oss's own files have mlp1_weight.blocks and mlp1_bias.
    if (prefix_.ends_with("weight.")) {
      const StoredTensor* bias = model_.find(prefix_.substr(0, prefix_.rfind("weight.")) + "bias");
      if (bias != nullptr) layer_.bias = bias->tensor;
    }
    finish("mxfp4");
  }

  void read_gptq_or_awq() {
    begin(config_.method.empty() ? "gptq or awq" : config_.method, true);
    expect(config_.method.starts_with("gptq") || config_.method == "awq",
           "its tensors are GPTQ's or AWQ's, but the config's method is ", config_.method);
    with_fitting_scheme([&](const Scheme& scheme) {
      if (config_.method == "awq" && scheme.symmetric && !has("qzeros"))
        fail(ErrorKind::unsupported, "AWQ without zero points is not supported");
      for (const char* name : {"qweight", "qzeros", "scales"}) take(name);
      take_if_present("g_idx", "g_idx");
      finish(config_.method);
      expect_order(scheme, "g_idx", part("scales").rows());
    });
  }

  void read_bitsandbytes() {
    begin("bitsandbytes");
    const Tensor& state_bytes =
        part(has("weight.quant_state.bitsandbytes__fp4") ? "weight.quant_state.bitsandbytes__fp4"
                                                         : "weight.quant_state.bitsandbytes__nf4");
    within("tensor '" + state_bytes.name() + "'", [&] {
      const Json state = Json::parse(as_text(state_bytes.bytes()));
      const Shape shape = state["shape"].integers();
      if (shape.size() != 2)
        fail(ErrorKind::unsupported, "the weight has ", shape.size(), " dimensions; expected 2");
      NamedNumbers& numbers = layer_.arguments.numbers;
      numbers = {{"rows", shape[0]}, {"cols", shape[1]}};
      for (const char* name : {"blocksize", "nested_blocksize", "nested_offset"}) {
        if (state[name]) numbers[name] = state[name].number();
      }
    });
    take("weight");
    take("absmax", "weight.absmax");
    take("quant_map", "weight.quant_map");
    if (part("weight.absmax").type() == ElementType::u8) {
      take("nested_absmax", "weight.nested_absmax");
      take("nested_quant_map", "weight.nested_quant_map");
    }
    finish("bitsandbytes");
  }

  void read_packed() {
    const Tensor& packed = part("weight_packed");
    const bool integers = size_of(packed.type()) != 1;
    begin("compressed-tensors", integers);
    if (has("meta") || packed.rank() > 2) {
      fail(ErrorKind::unsupported,
           has("meta") ? "the marlin-24 layout" : "a stack of packed weights", " is not supported");
    }
    if (!integers) {
      read_microscaled("weight_packed");
      return;
    }
    layer_.info.source = "pack-quantized";
    with_fitting_scheme([&](const Scheme& scheme) {
      for (const char* name : {"weight_packed", "weight_scale", "weight_shape"}) take(name);
      if (!scheme.symmetric || has("weight_zero_point")) take("weight_zero_point");
      take_if_present("weight_g_idx", "weight_g_idx");
      finish("pack-quantized");
      const Tensor& scales = part("weight_scale");
      expect_order(scheme, "weight_g_idx", scales.rank() == 2 ? scales.cols() : 1);
    });
  }

  /// The bytes of a row's codes for each of its scales tell these formats apart.
  void read_microscaled(std::string_view codes_name) {
    const Tensor& codes = part(codes_name);
    const Tensor& scales = part(scales_name());
    if (is_float(scales.type())) {
      fail(ErrorKind::unsupported, "packed float codes with ", name_of(scales.type()),
           " scales are not supported; expected E4M3 or E8M0 scales");
    }
    refuse_act_order();
    refuse_zero_points();
    take("codes", codes_name);
    take("scales", scales_name());
    std::string_view convention = codes.cols() == 24 * scales.cols() ? "mxfp6-e2m3" : "mxfp4";
    if (codes.type() == ElementType::e4m3) convention = "mxfp8";
    if (codes.type() == ElementType::e5m2) convention = "mxfp8-e5m2";
    if (scales.type() == ElementType::e4m3 || has("weight_scale_2") || has("weight_global_scale")) {
      convention = "nvfp4";
      if (codes_name == "weight") {
        take("global_scale", "weight_scale_2");
      } else {
        take("global_divisor", "weight_global_scale");
      }
    }
    layer_.info.source = convention;
    finish(convention);
  }

  /// The name of the scales of an unpacked weight. Each multiplies, whatever it is called.
  [[nodiscard]] std::string_view scales_name() const {
    if (has("weight_scale_inv")) return "weight_scale_inv";
    return has("scale") && !has("weight_scale") ? "scale" : "weight_scale";
  }

  void read_fp8() {
    const Tensor& weight = part("weight");
    const Tensor& scales = part(scales_name());
    if (size_of(scales.type()) == 1 && scales.has_shape({weight.rows(), weight.cols() / 32})) {
      read_microscaled("weight");
      return;
    }
    refuse_zero_points();
    // ModelOpt gives a grid of blocks as [rows, 1, columns, 1].
    const bool grid = scales.rank() == 4 || (scales_name() != "weight_scale" && scales.size() > 1 &&
                                             !scales.has_shape({weight.rows()}));
    with_fitting_scheme([&](const Scheme& scheme) {
      take("codes", "weight");
      take("scales", scales_name());
      layer_.info.source = grid || scheme.numbers.contains("block_rows") ? "fp8-block" : "fp8";
      finish(layer_.info.source);
      refuse_act_order(scheme);
    });
  }

  void read_int8() {
    layer_.info.source = "int8";
    with_fitting_scheme([&](const Scheme& scheme) {
      if (scheme.numbers.contains("block_rows"))
        fail(ErrorKind::unsupported, "integer weights in 2-D blocks are not supported");
      take("codes", "weight");
      take("scales", "weight_scale");
      if (!scheme.symmetric || has("weight_zero_point")) take("zero_points", "weight_zero_point");
      finish("int8");
      refuse_act_order(scheme);
    });
  }

  bool read_weight() {
    const StoredTensor* stored = find("weight");
    if (stored == nullptr && (has("compressed") || !config_.unsupported.empty())) {
      begin("compressed-tensors");
      fail(ErrorKind::unsupported, "sparse weights are not supported");
    }
    if (stored != nullptr) layer_.info.source = to_lower(stored->type_name);
    const Tensor& weight = part("weight");
    const bool matrix = weight.rank() == 2 && weight.size() != 0;
    if (is_float(weight.type())) {
      if (is_stack_of_matrices(weight)) fail(ErrorKind::unsupported, kStackedExperts);
      if (matrix) layer_.become_float(weight);
      return matrix;
    }
    if (!matrix && !has(scales_name())) return false;
    begin(name_of(weight.type()));
    if (!matrix) {
      fail(ErrorKind::unsupported, "its shape is ", to_string(weight.shape()),
           "; expected a matrix");
    }
    read_quantized_weight(weight.type());
    return true;
  }

  void read_quantized_weight(ElementType type) {
    const bool scaled = has(scales_name());
    if ((type == ElementType::e4m3 || type == ElementType::e5m2) &&
        (scaled || !config_.method.empty())) {
      read_fp8();
    } else if (type == ElementType::i8 && scaled && config_.method == "compressed-tensors") {
      read_int8();
    } else if (type == ElementType::u8 && scaled && size_of(part(scales_name()).type()) == 1) {
      read_microscaled("weight");
    } else {
      fail(ErrorKind::unsupported, name_of(type), " weights", config_.method.empty() ? "" : " of ",
           config_.method, " are not supported with the tensors beside them");
    }
  }

  const ModelFiles& model_;
  const QuantizationConfig& config_;
  std::string prefix_;
  Layer& layer_;
};

/// "a.b." for "a.b.c".
std::string prefix_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

/// The start that the names of a layer's tensors share, if this tensor shows that there is one.
std::optional<std::string> layer_prefix(const std::string& name) {
  if (name.ends_with("_blocks")) return name.substr(0, name.rfind("blocks"));
  if (name.ends_with("weight.absmax")) return name.substr(0, name.rfind("weight.absmax"));
  std::string prefix = prefix_of(name);
  if (std::ranges::count(kLayerParts, name.substr(prefix.size())) == 0) return std::nullopt;
  return prefix;
}

/// A tensor that belongs to no layer: a float matrix by any name, or something to own up to.
std::optional<Layer> loose_layer(const ModelFiles& model, const QuantizationConfig& config,
                                 const StoredTensor& stored) {
  const Tensor& tensor = stored.tensor;
  Layer layer = Layer::named(tensor.name(), model.file_of(stored));
  layer.info.source = to_lower(stored.type_name);
  if (stored.shape.size() < 2 || tensor.size() == 0 || tensor.name().ends_with("bias"))
    return std::nullopt;
  if (!is_float(tensor.type())) {
    if (config.method.empty()) return std::nullopt;
    layer.become_unsupported(
        !config.unsupported.empty()
            ? config.unsupported
            : concat("it is no part of any ", config.method, " layer that is supported"));
  } else if (tensor.rank() == 2) {
    layer.become_float(tensor);
  } else if (tensor.name().contains("experts")) {
    layer.become_unsupported(std::string(kStackedExperts));
  } else {
    return std::nullopt;
  }
  return layer;
}

/// GPT-2's Conv1D modules store [K,N]. Their biases give them away, unless they are square.
void find_transposed(std::vector<Layer>& layers, const QuantizationConfig& config) {
  const auto may_be_conv1d = [](const Layer& layer) {
    const std::string_view name = layer.info.name;
    return layer.weight && (name.ends_with("c_attn") || name.ends_with("q_attn") ||
                            name.ends_with("c_fc") || name.ends_with("c_proj"));
  };
  const auto is_conv1d = [&](const Layer& layer) {
    return may_be_conv1d(layer) && layer.bias && layer.bias->size() == layer.info.cols &&
           layer.info.rows != layer.info.cols;
  };
  if (config.model_type != "gpt2" && std::ranges::none_of(layers, is_conv1d)) return;
  for (Layer& layer : layers) {
    layer.transposed = may_be_conv1d(layer);
    if (layer.transposed) std::swap(layer.info.rows, layer.info.cols);
  }
}

}  // namespace

std::vector<Layer> safetensors_layers(const ModelFiles& model) {
  const QuantizationConfig config = QuantizationConfig::read(model.folder);
  std::vector<Layer> layers;
  std::map<std::string, bool> is_layer;  // By prefix.
  for (const auto& [name, stored] : model.tensors) {
    const std::optional<std::string> prefix = layer_prefix(name);
    if (!prefix || is_layer.contains(*prefix)) continue;
    Layer layer = Layer::named(prefix->empty() ? "weight" : prefix->substr(0, prefix->size() - 1),
                               model.file_of(stored));
    layer.info.projection = true;
    is_layer[*prefix] = within(layer.place(), [&] {
      try {
        return LayerReader(model, config, *prefix, layer).read();
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::unsupported) throw;
        layer.become_unsupported(error.what());
        return true;
      }
    });
    if (is_layer[*prefix]) layers.push_back(std::move(layer));
  }
  find_transposed(layers, config);

  for (const auto& [name, stored] : model.tensors) {
    const auto is_prefix = [&](const std::string& start) {
      return !start.empty() && is_layer.contains(start);
    };
    if (layer_prefix(name) || is_prefix(prefix_of(name)) ||
        is_prefix(name.substr(0, name.rfind('_') + 1)))
      continue;
    if (auto layer = loose_layer(model, config, stored)) layers.push_back(std::move(*layer));
  }
  return layers;
}

}  // namespace nybble
