#include "nybble/quantized_tensors.hpp"

#include <cstdint>
#include <optional>

#include "api/backends.hpp"
#include "api/regions.hpp"
#include "format/import/importer.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace nybble {

/// One of the two.
struct QuantizedTensors::State {
  std::optional<FieldMatrix> in_place;
  std::optional<QuantizedMatrix> imported;
};

namespace {

Region region_of(const void* data, std::size_t size) {
  return {reinterpret_cast<std::uintptr_t>(data), 1, size, size};
}

}  // namespace

QuantizedTensors::QuantizedTensors(std::string_view convention, const NamedTensors& tensors,
                                   const NamedNumbers& numbers, Device device,
                                   const Context& context)
    : device_(device) {
  const TensorPacker* packer = backend_for(device).tensor_packer();
  const auto is_on_device = [=](const void* data) {
    return packer != nullptr && data != nullptr && packer->holds(data);
  };
  const std::string lower = to_lower(convention);
  Arguments arguments = checked_arguments(lower, tensors, numbers);
  for (auto& [name, tensor] : arguments.tensors) {
    if (is_on_device(tensor.view().data)) tensor = Tensor(name, tensor.view(), device, context);
    if (!is_bulk(name)) tensor = tensor.on_host();
  }

  State state{plan_import(lower, arguments).describe(), std::nullopt};
  if (!state.in_place || !is_on_device(state.in_place->fields.codes.data)) {
    for (auto& [name, tensor] : arguments.tensors) tensor = tensor.on_host();
    const PendingMatrix matrix = plan_import(lower, arguments);
    state = {std::nullopt, matrix.import({0, matrix.rows, 0, matrix.cols}, context)};
  }
  state_ = std::make_shared<State>(std::move(state));
}

const MatrixSpec& QuantizedTensors::spec() const {
  return is_in_place() ? state_->in_place->spec : state_->imported->spec();
}

bool QuantizedTensors::is_in_place() const { return state_->in_place.has_value(); }

PackedMatrix pack_into(const QuantizedTensors& tensors, std::span<std::byte> memory,
                       const Context& context) {
  const auto& [in_place, imported] = *tensors.state_;
  if (imported) return pack_into(*imported, tensors.device(), memory, context);
  PackedMatrix packed(tensors.spec(), tensors.device(), memory);
  memory = memory.first(packed.size());
  for (const Fields& fields :
       {in_place->fields.codes, in_place->fields.scales, in_place->fields.offsets}) {
    require(fields.size == 0 || !overlap(region_of(fields.data, fields.size),
                                         region_of(memory.data(), memory.size())),
            "the packed matrix's memory overlaps a tensor that it is packed from");
  }
  backend_for(tensors.device()).tensor_packer()->pack(*in_place, memory, context);
  return packed;
}

PackedMatrix pack(const QuantizedTensors& tensors, const Context& context) {
  const Buffer buffer(tensors.device(), packed_size(tensors.spec(), tensors.device()), context);
  pack_into(tensors, {static_cast<std::byte*>(buffer.data()), buffer.size()}, context);
  return {tensors.spec(), tensors.device(), buffer};
}

}  // namespace nybble
