#pragma once

// What every C function needs: checked arguments on the way in, and no exception on the way out.

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "nybble/checkpoint.hpp"
#include "nybble/experts.hpp"
#include "nybble/nybble.h"
#include "nybble/packed_matrix.hpp"
#include "nybble/quantized_tensors.hpp"
#include "support/fail.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.
struct nybble_buffer {
  nybble::Buffer value;
};
struct nybble_quantized {
  nybble::QuantizedMatrix value;
};
struct nybble_tensors {
  nybble::QuantizedTensors value;
};
struct nybble_packed {
  nybble::PackedMatrix value;
};
struct nybble_experts {
  nybble::PackedExperts value;
};
struct nybble_checkpoint {
  nybble::Checkpoint value;
};
// NOLINTEND(readability-identifier-naming)

namespace nybble::c {

/// Records the message of the exception being handled, and returns its status.
nybble_status report_exception() noexcept;

template <class Body>
nybble_status guard(const Body& body) noexcept {
  try {
    body();
    return NYBBLE_OK;
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return pointer;
}

template <class T>
std::span<T> given(T* items, std::size_t count, const char* name) {
  return {count != 0 ? given(items, name) : nullptr, count};
}

/// Stores what `compute` returns, unless it throws.
template <class T, class Compute>
nybble_status answer(T* result, const Compute& compute) noexcept {
  return guard([&] {
    given(result, "the pointer to the result");
    *result = compute();
  });
}

/// The same, in a new handle.
template <class Handle, class Make>
nybble_status create(Handle** result, const Make& make) {
  return answer(result, [&] { return new Handle{make()}; });
}

/// The C constants have the values of the C++ enumerators.
template <class Enum>
Enum to_enum(std::int32_t value, Enum last, const char* name) {
  require(value >= 0 && value <= static_cast<int>(last), name, " is ", value, "; expected 0 to ",
          static_cast<int>(last));
  return static_cast<Enum>(value);
}

template <class Descriptor>
Descriptor sized(const Descriptor& descriptor, const char* name) {
  require(descriptor.struct_size == sizeof(Descriptor), "the struct_size of nybble_", name, " is ",
          descriptor.struct_size, "; expected ", sizeof(Descriptor), ", from nybble_default_", name,
          "()");
  return descriptor;
}

inline Device to_device(const char* name) { return Device::parse(given(name, "the device")); }

inline MatrixView to_view(const nybble_matrix& matrix, const char* type_name) {
  return {matrix.data, to_enum(matrix.type, DType::bf16, type_name), matrix.rows, matrix.cols,
          matrix.stride};
}

inline MutableMatrixView to_view(const nybble_mutable_matrix& matrix, const char* type_name) {
  return {matrix.data, to_enum(matrix.type, DType::bf16, type_name), matrix.rows, matrix.cols,
          matrix.stride};
}

inline VectorView to_view(const nybble_vector& vector, const char* type_name) {
  return {vector.data, to_enum(vector.type, DType::bf16, type_name), vector.size};
}

inline Activation to_activation(std::int32_t value) {
  return to_enum(value, Activation::clamped_swiglu, "the activation");
}

inline void check_rank(const char* name, std::int64_t rank) {
  require(rank >= 0 && rank <= NYBBLE_MAX_RANK, "tensor '", name, "' has ", rank,
          " dimensions; expected 0 to ", +NYBBLE_MAX_RANK);
}

MatrixSpec to_spec(const nybble_spec* spec);
std::vector<QuantizedMatrix> to_matrices(nybble_quantized* const* handles, std::size_t count);

/// Copies as much as fits, and a terminator.
inline void copy_text(std::string_view text, std::span<char> to) {
  to[text.copy(to.data(), to.size() - 1)] = '\0';
}

/// A `Context` for as long as this object lives.
class BorrowedContext final : public ThreadPool {
 public:
  explicit BorrowedContext(const nybble_context* context)
      : context_(context != nullptr ? *context : nybble_context{}) {
    if (context_.pool != nullptr) given(context_.pool->run, "the thread pool's run function");
  }

  [[nodiscard]] Context get() {
    return {context_.stream, context_.pool != nullptr ? this : nullptr};
  }

  [[nodiscard]] int concurrency() const override { return context_.pool->concurrency; }
  void run(int count, Task task, void* argument) override {
    context_.pool->run(context_.pool->self, count, task, argument);
  }

 private:
  nybble_context context_;
};

/// Returns `use(options)` on their C++ form.
template <class Use>
auto with_options(const nybble_options* options, const Use& use) {
  const nybble_options from =
      options != nullptr ? sized(*options, "options") : nybble_default_options();
  BorrowedContext context(&from.context);
  return use(Options{to_enum(from.precision, Precision::fast, "the precision"),
                     from.batch_invariant != 0,
                     context.get(),
                     {static_cast<std::byte*>(from.workspace), from.workspace_size}});
}

}  // namespace nybble::c
