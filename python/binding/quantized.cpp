#include "quantized.hpp"

#include <tuple>

#include "bindings.hpp"

namespace nybble::python {

Quantized Quantized::of_arrays(std::string_view convention,
                               const std::map<std::string, nb::handle>& arrays,
                               const NamedNumbers& numbers, bool copy) {
  std::vector<Array> held;
  std::vector<Buffer> staged;
  NamedTensors tensors;
  Device gpu;
  Context context;
  for (const auto& [name, object] : arrays) {
    Array& array = held.emplace_back(object, name.c_str());
    const bool stays = array.device().kind == DeviceKind::cuda;
    tensors[name] = {stays ? array.bytes().data() : python::on_host(array, staged.emplace_back()),
                     array.type(),
                     {array.shape().begin(), array.shape().end()}};
    if (!stays) continue;
    gpu = array.device();
    if (array.is_ordered()) context = array.context();
  }
  if (gpu == Device{})
    return Quantized(without_gil([&] { return from_tensors(convention, tensors, numbers); }));

  const QuantizedTensors view = without_gil([&] {
    synchronize(gpu, context);
    return QuantizedTensors(convention, tensors, numbers, gpu);
  });
  Quantized referring(view, std::move(held));
  if (!copy) return referring;
  return Quantized(without_gil([&] { return referring.packed_for(gpu); }));
}

const MatrixSpec& Quantized::spec() const {
  return std::visit([](const auto& values) -> const MatrixSpec& { return values.spec(); }, values_);
}

std::size_t Quantized::size() const {
  const auto* matrix = std::get_if<QuantizedMatrix>(&values_);
  return matrix != nullptr ? matrix->size() : packed_size(spec(), device());
}

Device Quantized::device() const {
  if (const auto* packed = std::get_if<PackedMatrix>(&values_)) return packed->device();
  if (const auto* tensors = std::get_if<QuantizedTensors>(&values_)) return tensors->device();
  return {};
}

QuantizedMatrix Quantized::on_host() const {
  if (const auto* matrix = std::get_if<QuantizedMatrix>(&values_)) return *matrix;
  const auto* packed = std::get_if<PackedMatrix>(&values_);
  return unpack(packed != nullptr ? *packed : pack(std::get<QuantizedTensors>(values_)));
}

PackedMatrix Quantized::packed_for(Device target) const {
  const auto* packed = std::get_if<PackedMatrix>(&values_);
  if (packed != nullptr && target == device()) return *packed;
  const Buffer memory(target, packed_size(spec(), target));
  const std::span bytes(static_cast<std::byte*>(memory.data()), memory.size());
  std::ignore = packed_into(target, bytes, {});
  return {spec(), target, memory};
}

PackedMatrix Quantized::packed_into(Device target, std::span<std::byte> memory,
                                    const Context& context) const {
  PackedMatrix result(spec(), target, memory);
  if (target != device() || target == Device{}) {
    pack_into(on_host(), target, memory, context);
  } else if (const auto* packed = std::get_if<PackedMatrix>(&values_)) {
    copy(target, memory.data(), packed->data(), packed->size(), context);
  } else {
    pack_into(std::get<QuantizedTensors>(values_), memory, context);
  }
  synchronize(target, context);
  return result;
}

std::vector<QuantizedMatrix> on_host(const std::vector<const Quantized*>& matrices) {
  std::vector<QuantizedMatrix> fetched;
  fetched.reserve(matrices.size());
  for (const Quantized* matrix : matrices) fetched.push_back(matrix->on_host());
  return fetched;
}

const void* on_host(Array& array, Buffer& staging) {
  const std::span<std::byte> bytes = array.bytes();
  if (array.device() == Device{}) return bytes.data();
  const Context context = array.context();
  staging = Buffer(Device{}, bytes.size());
  without_gil([&] { copy(array.device(), staging.data(), bytes.data(), bytes.size(), context); });
  return staging.data();
}

}  // namespace nybble::python
