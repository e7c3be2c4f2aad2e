#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "nybble/export.h"

namespace nybble {

/// The type of a raw tensor's elements. The first three are those of `DType`, in its order.
enum class ElementType : std::uint8_t {
  f32,
  f16,
  bf16,
  f64,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  e4m3,
  e5m2,
  e8m0,
  boolean,
};

NYBBLE_API int size_of(ElementType type);
/// The enumerator's own name, but "bool" for `boolean`.
NYBBLE_API std::string_view name_of(ElementType type);

/// A contiguous row-major tensor that the caller owns, in host memory unless a function says
/// otherwise. `data` may have any alignment, and an empty shape means one element.
struct TensorView {
  const void* data = nullptr;
  ElementType type = ElementType::u8;
  std::vector<std::int64_t> shape;
};

}  // namespace nybble
