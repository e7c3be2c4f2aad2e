#include "nybble/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "checkpoint/layer.hpp"
#include "support/arithmetic.hpp"
#include "support/grid.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

template <class Element>
void transpose(const void* from, MutableMatrixView to) {
  constexpr std::int64_t kBand = 16;
  parallel_for({}, to.rows, kBand, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t k = 0; k < to.cols; ++k) {
      for (std::int64_t n = begin; n < end; ++n) {
        store(to.data, (n * to.cols) + k, load<Element>(from, (k * to.rows) + n));
      }
    }
  });
}

/// The expert's part of a tensor, or all of it for a plain layer.
Tensor part_for(const Tensor& tensor, std::optional<std::int64_t> expert) {
  return expert ? tensor[*expert] : tensor;
}

}  // namespace

struct Checkpoint::Contents {
  explicit Contents(const std::filesystem::path& source)
      : path(source.string()), model(ModelFiles::open(source)) {}

  std::string path;
  ModelFiles model;
  std::vector<Layer> layers = layers_of(model);
  std::vector<LayerInfo> infos{};
  std::map<std::string, std::size_t, std::less<>> index{};

  [[nodiscard]] const Layer& layer(std::string_view name,
                                   std::optional<std::int64_t> expert) const {
    const auto found = index.find(name);
    require(found != index.end(), path, " has no layer '", name, "'",
            layers.empty() ? "" : "; its layers have names like '" + layers.back().info.name + "'");
    const Layer& result = layers[found->second];
    if (result.info.kind == LayerKind::unsupported) {
      fail(ErrorKind::unsupported, result.place(), " (", result.info.source,
           "): ", result.info.reason);
    }
    const std::int64_t experts = result.info.experts;
    require(experts != 0 || !expert, "layer '", name, "' has no experts");
    require(experts == 0 || (expert && *expert >= 0 && *expert < experts), "layer '", name,
            "' is a stack of ", experts, " experts; expected an expert from 0 to ", experts - 1);
    return result;
  }
};

Checkpoint::Checkpoint(const std::filesystem::path& path) {
  auto contents = std::make_shared<Contents>(path);
  for (const Layer& layer : contents->layers) {
    contents->index[layer.info.name] = contents->infos.size();
    contents->infos.push_back(layer.info);
  }
  contents_ = std::move(contents);
}

std::span<const LayerInfo> Checkpoint::layers() const { return contents_->infos; }

const LayerInfo* Checkpoint::find(std::string_view name) const {
  const auto found = contents_->index.find(name);
  return found != contents_->index.end() ? &contents_->infos[found->second] : nullptr;
}

QuantizedMatrix Checkpoint::load(std::string_view name, std::optional<std::int64_t> expert,
                                 const Context& context) const {
  const LayerInfo& info = contents_->layer(name, expert).info;
  return load_shard(name, {0, info.rows, 0, info.cols}, expert, context);
}

QuantizedMatrix Checkpoint::load_shard(std::string_view name, const Shard& shard,
                                       std::optional<std::int64_t> expert,
                                       const Context& context) const {
  const Layer& layer = contents_->layer(name, expert);
  require(layer.info.kind == LayerKind::quantized, "layer '", name, "' is not quantized; it holds ",
          layer.info.source, " weights");
  const auto [row_begin, row_end, col_begin, col_end] = shard;
  require(row_begin >= 0 && row_begin < row_end && row_end <= layer.info.rows && col_begin >= 0 &&
              col_begin < col_end && col_end <= layer.info.cols,
          "the shard has rows [", row_begin, ",", row_end, ") and columns [", col_begin, ",",
          col_end, "); expected a part of layer '", name, "', which is [", layer.info.rows, ",",
          layer.info.cols, "]");
  return within(layer.place(),
                [&] { return layer.plan(expert.value_or(0)).import(shard, context); });
}

FloatMatrix Checkpoint::load_float(std::string_view name,
                                   std::optional<std::int64_t> expert) const {
  const Layer& layer = contents_->layer(name, expert);
  if (!layer.weight) {
    fail(ErrorKind::invalid_argument, "layer '", name, "' is quantized, as ", layer.info.source,
         "; expected float weights");
  }
  const Tensor weight = part_for(*layer.weight, expert);
  MatrixView view{weight.view().data, weight.dtype(), layer.info.rows, layer.info.cols};
  const bool aligned = reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0;
  if (aligned && !layer.transposed) return {view, contents_};

  const std::shared_ptr<void> copy = os::allocate(weight.bytes().size());
  const MutableMatrixView to{copy.get(), view.dtype, view.rows, view.cols};
  if (!layer.transposed) {
    std::memcpy(to.data, view.data, weight.bytes().size());
  } else if (view.dtype == DType::f32) {
    transpose<std::uint32_t>(view.data, to);
  } else {
    transpose<std::uint16_t>(view.data, to);
  }
  return {to, copy};
}

VectorView Checkpoint::bias(std::string_view name, std::optional<std::int64_t> expert) const {
  const Layer& layer = contents_->layer(name, expert);
  if (!layer.bias) return {};
  const Tensor& biases = *layer.bias;
  return within(layer.place(), [&] {
    const Shape shape = {std::max<std::int64_t>(layer.info.experts, 1), layer.info.rows};
    biases.expect_shape(shape);
    return VectorView{biases.reshaped(shape)[expert.value_or(0)].view().data, biases.dtype(),
                      layer.info.rows};
  });
}

std::vector<std::string> Checkpoint::tensor_names() const {
  std::vector<std::string> names;
  for (const auto& [name, stored] : contents_->model.tensors) names.push_back(name);
  return names;
}

TensorView Checkpoint::tensor(std::string_view name) const {
  const StoredTensor* stored = contents_->model.find(name);
  if (stored == nullptr)
    fail(ErrorKind::invalid_argument, contents_->path, " has no tensor '", name, "'");
  if (stored->opaque) {
    fail(ErrorKind::unsupported, "tensor '", name, "' is of type ", stored->type_name,
         ", which is not supported");
  }
  return stored->tensor.view();
}

}  // namespace nybble
