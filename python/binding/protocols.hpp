#pragma once

// The C structures of two array protocols, so that neither NumPy nor torch is needed to build.

#include <nanobind/ndarray.h>

#include <cstdint>

namespace nybble::python {

/// What the capsule in NumPy's `__array_struct__` points to.
struct ArrayInterface {
  static constexpr int kAligned = 0x100;
  static constexpr int kNativeByteOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int version;
  int rank;
  char kind;
  int element_bytes;
  int flags;
  const Py_intptr_t* shape;
  const Py_intptr_t* byte_strides;
  void* data;
};

/// DLPack's `DLManagedTensorVersioned`.
struct ManagedTensor {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* manager;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  nanobind::dlpack::dltensor tensor;
};

/// DLPack's `DLPackExchangeAPI`, in a type's `__dlpack_c_exchange_api__`. Functions return 0 or -1.
struct ExchangeApi {
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";
  using ReportError = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_table;
  int (*allocate)(nanobind::dlpack::dltensor* like, ManagedTensor** result, void* context,
                  ReportError report);
  int (*export_owned)(void* object, ManagedTensor** result);
  int (*import_owned)(ManagedTensor* tensor, void** object);
  int (*view)(void* object, nanobind::dlpack::dltensor* result);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace nybble::python
