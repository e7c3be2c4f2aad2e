#include "nybble/view.hpp"

#include <array>
#include <utility>

#include "format/element.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"
#include "support/text.hpp"

namespace nybble {

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 3> kNames = {"f32", "f16", "bf16"};
  return kNames.at(std::to_underlying(dtype));
}

DType parse_dtype(std::string_view name) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    if (to_lower(name) == name_of(dtype)) return dtype;
  }
  fail(ErrorKind::invalid_argument, "unknown type '", name, "'; expected f32, f16 or bf16");
}

void convert(MatrixView from, MutableMatrixView to) {
  require(from.rows == to.rows && from.cols == to.cols, "cannot convert [", from.rows, ",",
          from.cols, "] into [", to.rows, ",", to.cols, "]; the shapes must be equal");
  parallel_rows({}, from.rows, from.cols, [&](std::int64_t row) {
    for (std::int64_t col = 0; col < from.cols; ++col) {
      store_float(to.data, to.dtype, (row * to.stride) + col,
                  load_float(from.data, from.dtype, (row * from.stride) + col));
    }
  });
}

}  // namespace nybble
