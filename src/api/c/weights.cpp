// Quantized matrices and their packing.

#include <optional>
#include <vector>

#include "api/c/boundary.hpp"
#include "nybble/import.hpp"
#include "nybble/quantize.hpp"
#include "nybble/rearrange.hpp"

namespace nybble::c {
namespace {

static_assert(NYBBLE_BOOL == static_cast<int>(ElementType::boolean));
static_assert(NYBBLE_ROW_FACTOR_DIVIDES == static_cast<int>(RowFactor::divides));
static_assert(NYBBLE_SCALE_LEAST_ERROR == static_cast<int>(ScaleRule::least_error));
static_assert(NYBBLE_PACKED_ALIGNMENT == PackedMatrix::kAlignment);

const QuantizedMatrix& value_of(const nybble_quantized* handle) {
  return given(handle, "the quantized matrix")->value;
}
const PackedMatrix& value_of(const nybble_packed* handle) {
  return given(handle, "the packed matrix")->value;
}
const QuantizedTensors& value_of(const nybble_tensors* handle) {
  return given(handle, "the view of tensors")->value;
}

nybble_spec from_spec(const MatrixSpec& spec) {
  nybble_spec result = {
      {}, spec.rows, spec.cols, static_cast<std::int32_t>(spec.row_factor), spec.permuted_cols};
  copy_text(spec.format.name(), result.format);
  return result;
}

TensorView to_value(const nybble_tensor& tensor) {
  check_rank(tensor.name, tensor.rank);
  return {tensor.data,
          to_enum(tensor.type, ElementType::boolean, "a tensor's type"),
          {tensor.shape, tensor.shape + tensor.rank}};
}
double to_value(const nybble_number& number) { return number.value; }

template <class Map, class Item>
Map by_name(std::span<const Item> items) {
  Map map;
  for (const Item& item : items) {
    const char* name = given(item.name, "the name of a tensor or number");
    require(map.emplace(name, to_value(item)).second, "'", name, "' is given twice");
  }
  return map;
}

NamedTensors to_tensors(const nybble_tensor* tensors, std::size_t count) {
  return by_name<NamedTensors>(given(tensors, count, "the array of tensors"));
}
NamedNumbers to_numbers(const nybble_number* numbers, std::size_t count) {
  return by_name<NamedNumbers>(given(numbers, count, "the array of numbers"));
}

}  // namespace

MatrixSpec to_spec(const nybble_spec* spec) {
  const auto& name = given(spec, "the spec")->format;
  return {Format::parse({std::begin(name), std::ranges::find(name, '\0')}), spec->rows, spec->cols,
          to_enum(spec->row_factor, RowFactor::divides, "the row factor"), spec->permuted_cols};
}

std::vector<QuantizedMatrix> to_matrices(nybble_quantized* const* handles, std::size_t count) {
  std::vector<QuantizedMatrix> matrices;
  for (const nybble_quantized* handle : given(handles, count, "the array of matrices")) {
    matrices.push_back(value_of(handle));
  }
  return matrices;
}

extern "C" {

NYBBLE_API nybble_status nybble_quantize(const nybble_matrix* weights, const char* format,
                                         const nybble_quantize_options* options,
                                         nybble_quantized** result) {
  return create(result, [&] {
    const nybble_quantize_options from = options != nullptr ? sized(*options, "quantize_options")
                                                            : nybble_default_quantize_options();
    return quantize(to_view(*given(weights, "the weights' matrix"), "the weights' type"),
                    Format::parse(given(format, "the format")),
                    {to_enum(from.scale_rule, ScaleRule::torchao, "the scale rule"),
                     from.global_scale != 0 ? std::optional(from.global_scale) : std::nullopt,
                     BorrowedContext(&from.context).get()});
  });
}

NYBBLE_API nybble_status nybble_from_tensors(const char* convention, const nybble_tensor* tensors,
                                             size_t tensor_count, const nybble_number* numbers,
                                             size_t number_count, const nybble_context* context,
                                             nybble_quantized** result) {
  return create(result, [&] {
    return from_tensors(given(convention, "the convention"), to_tensors(tensors, tensor_count),
                        to_numbers(numbers, number_count), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_quantized_spec(const nybble_quantized* matrix, nybble_spec* spec) {
  return answer(spec, [&] { return from_spec(value_of(matrix).spec()); });
}

NYBBLE_API nybble_status nybble_dequantize(const nybble_quantized* matrix, float* weights,
                                           size_t count, const nybble_context* context) {
  return guard([&] {
    value_of(matrix).dequantize(given(weights, count, "the output"),
                                BorrowedContext(context).get());
  });
}

NYBBLE_API void nybble_quantized_free(nybble_quantized* matrix) { delete matrix; }

NYBBLE_API nybble_status nybble_slice_rows(const nybble_quantized* matrix, int64_t begin,
                                           int64_t end, const nybble_context* context,
                                           nybble_quantized** result) {
  return create(result, [&] {
    return slice_rows(value_of(matrix), begin, end, BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_slice_cols(const nybble_quantized* matrix, int64_t begin,
                                           int64_t end, const nybble_context* context,
                                           nybble_quantized** result) {
  return create(result, [&] {
    return slice_cols(value_of(matrix), begin, end, BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_concatenate(nybble_quantized* const* parts, size_t count,
                                            const nybble_context* context,
                                            nybble_quantized** result) {
  return create(result, [&] {
    return concatenate(to_matrices(parts, count), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_interleave(const nybble_quantized* gate, const nybble_quantized* up,
                                           const nybble_context* context,
                                           nybble_quantized** result) {
  return create(result, [&] {
    return interleave(value_of(gate), value_of(up), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_packed_size(const nybble_spec* spec, const char* device,
                                            size_t* size) {
  return answer(size, [&] { return packed_size(to_spec(spec), to_device(device)); });
}

NYBBLE_API nybble_status nybble_pack(const nybble_quantized* matrix, const char* device,
                                     const nybble_context* context, nybble_packed** result) {
  return create(result, [&] {
    return pack(value_of(matrix), to_device(device), BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_pack_into(const nybble_quantized* matrix, const char* device,
                                          void* memory, size_t size, const nybble_context* context,
                                          nybble_packed** result) {
  return create(result, [&] {
    return pack_into(value_of(matrix), to_device(device), {static_cast<std::byte*>(memory), size},
                     BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_packed_view(const nybble_spec* spec, const char* device,
                                            const void* memory, size_t size,
                                            nybble_packed** result) {
  return create(result, [&] {
    return PackedMatrix(to_spec(spec), to_device(device),
                        {static_cast<const std::byte*>(memory), size});
  });
}

NYBBLE_API nybble_status nybble_packed_spec(const nybble_packed* matrix, nybble_spec* spec) {
  return answer(spec, [&] { return from_spec(value_of(matrix).spec()); });
}

NYBBLE_API nybble_status nybble_unpack(const nybble_packed* matrix, const nybble_context* context,
                                       nybble_quantized** result) {
  return create(result, [&] { return unpack(value_of(matrix), BorrowedContext(context).get()); });
}

NYBBLE_API void nybble_packed_free(nybble_packed* matrix) { delete matrix; }

NYBBLE_API nybble_status nybble_view_tensors(const char* convention, const nybble_tensor* tensors,
                                             size_t tensor_count, const nybble_number* numbers,
                                             size_t number_count, const char* device,
                                             const nybble_context* context,
                                             nybble_tensors** result) {
  return create(result, [&] {
    return QuantizedTensors(given(convention, "the convention"), to_tensors(tensors, tensor_count),
                            to_numbers(numbers, number_count), to_device(device),
                            BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_tensors_spec(const nybble_tensors* tensors, nybble_spec* spec) {
  return answer(spec, [&] { return from_spec(value_of(tensors).spec()); });
}

NYBBLE_API nybble_status nybble_pack_tensors(const nybble_tensors* tensors,
                                             const nybble_context* context,
                                             nybble_packed** result) {
  return create(result, [&] { return pack(value_of(tensors), BorrowedContext(context).get()); });
}

NYBBLE_API nybble_status nybble_pack_tensors_into(const nybble_tensors* tensors, void* memory,
                                                  size_t size, const nybble_context* context,
                                                  nybble_packed** result) {
  return create(result, [&] {
    return pack_into(value_of(tensors), {static_cast<std::byte*>(memory), size},
                     BorrowedContext(context).get());
  });
}

NYBBLE_API void nybble_tensors_free(nybble_tensors* tensors) { delete tensors; }

}  // extern "C"

}  // namespace nybble::c
