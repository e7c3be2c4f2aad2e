// Models on disk.

#include <optional>

#include "api/c/boundary.hpp"

namespace nybble::c {
namespace {

static_assert(NYBBLE_LAYER_UNSUPPORTED == static_cast<int>(LayerKind::unsupported));

const Checkpoint& value_of(const nybble_checkpoint* handle) {
  return given(handle, "the checkpoint")->value;
}

std::optional<std::int64_t> to_expert(std::int64_t expert) {
  return expert != NYBBLE_NO_EXPERT ? std::optional(expert) : std::nullopt;
}

}  // namespace

extern "C" {

NYBBLE_API nybble_status nybble_checkpoint_open(const char* path, nybble_checkpoint** result) {
  return create(result, [&] { return Checkpoint(given(path, "the path")); });
}

NYBBLE_API size_t nybble_checkpoint_layer_count(const nybble_checkpoint* checkpoint) {
  return checkpoint != nullptr ? checkpoint->value.layers().size() : 0;
}

NYBBLE_API nybble_status nybble_checkpoint_layer(const nybble_checkpoint* checkpoint, size_t index,
                                                 nybble_layer_info* layer) {
  return answer(layer, [&]() -> nybble_layer_info {
    const auto layers = value_of(checkpoint).layers();
    require(index < layers.size(), "the layer's index is ", index, "; expected less than ",
            layers.size());
    const LayerInfo& info = layers[index];
    return {info.name.c_str(),   info.source.c_str(),
            info.reason.c_str(), static_cast<std::int32_t>(info.kind),
            info.rows,           info.cols,
            info.experts};
  });
}

NYBBLE_API nybble_status nybble_checkpoint_load(const nybble_checkpoint* checkpoint,
                                                const char* layer, int64_t expert,
                                                const nybble_context* context,
                                                nybble_quantized** result) {
  return create(result, [&] {
    return value_of(checkpoint)
        .load(given(layer, "the layer's name"), to_expert(expert), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_checkpoint_bias(const nybble_checkpoint* checkpoint,
                                                const char* layer, int64_t expert,
                                                nybble_vector* bias) {
  return answer(bias, [&]() -> nybble_vector {
    const VectorView view =
        value_of(checkpoint).bias(given(layer, "the layer's name"), to_expert(expert));
    return {view.data, static_cast<std::int32_t>(view.dtype), view.size};
  });
}

NYBBLE_API nybble_status nybble_checkpoint_tensor(const nybble_checkpoint* checkpoint,
                                                  const char* name, nybble_tensor* tensor) {
  return answer(tensor, [&] {
    const TensorView view = value_of(checkpoint).tensor(given(name, "the tensor's name"));
    check_rank(name, std::ssize(view.shape));
    nybble_tensor result = {name,
                            view.data,
                            static_cast<std::int32_t>(view.type),
                            static_cast<std::int32_t>(view.shape.size()),
                            {}};
    std::ranges::copy(view.shape, result.shape);
    return result;
  });
}

NYBBLE_API void nybble_checkpoint_free(nybble_checkpoint* checkpoint) { delete checkpoint; }

}  // extern "C"

}  // namespace nybble::c
