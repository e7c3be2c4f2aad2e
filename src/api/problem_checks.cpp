#include "api/problem_checks.hpp"

#include <cstdint>
#include <limits>

#include "support/fail.hpp"

namespace nybble {
namespace {

void check_shape(const char* name, MatrixView matrix, std::int64_t rows, std::int64_t cols,
                 const char* meaning) {
  require(matrix.rows == rows && matrix.cols == cols, name, " is [", matrix.rows, ",", matrix.cols,
          "]; expected ", meaning, " = [", rows, ",", cols, "]");
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void check_pointer(const char* name, const void* data, DType dtype) {
  require(data != nullptr, name, " is null");
  require(address(data) % size_of(dtype) == 0, name, " is at ", data,
          "; expected an address aligned to its ", size_of(dtype), "-byte elements");
}

void check_matrix(const char* name, MatrixView matrix, std::int64_t least_stride) {
  constexpr std::int64_t kMaxElements = std::numeric_limits<std::int64_t>::max() / 8;
  check_pointer(name, matrix.data, matrix.dtype);
  require(matrix.rows == 1 ||
              (matrix.stride >= least_stride && matrix.stride <= kMaxElements / matrix.rows),
          name, " has a row stride of ", matrix.stride, "; expected at least ", least_stride,
          ", and rows within the address space");
}

/// Exact for equal strides, as when both are column ranges of one array. Matrices with different
/// strides count as overlapping if their spans of memory do.
bool overlap(MatrixView first, MatrixView second) {
  if (address(first.data) > address(second.data)) std::swap(first, second);
  const std::uintptr_t distance = address(second.data) - address(first.data);
  const std::uintptr_t pitch = first.stride * size_of(first.dtype);
  const std::uintptr_t width = first.cols * size_of(first.dtype);
  if (distance >= ((first.rows - 1) * pitch) + width) return false;
  if (pitch == 0 || pitch != static_cast<std::uintptr_t>(second.stride * size_of(second.dtype))) {
    return true;
  }
  return distance % pitch < width ||
         (distance % pitch) + (second.cols * size_of(second.dtype)) > pitch;
}

}  // namespace

void check_shapes(const Problem& problem) {
  require(problem.b != nullptr, "B is null");
  const Epilogue& epilogue = problem.epilogue;
  const std::int64_t m = problem.a.rows;
  const std::int64_t n = problem.b->rows();
  require(m >= 0 && m <= kMaxDimension, "A has ", m, " rows; expected 0 to ", kMaxDimension);
  require(problem.a.cols == problem.b->cols(), "A is [", m, ",", problem.a.cols, "] and B is [", n,
          ",", problem.b->cols(), "]; expected the same K");
  if (epilogue.gated) {
    require(n % 2 == 0, "B has ", n, " rows; a gated product needs pairs of gate and up rows");
    check_shape("D", problem.d, m, n / 2, "[M,N/2]");
  } else {
    check_shape("D", problem.d, m, n, "[M,N]");
  }
  if (epilogue.beta != 0) check_shape("C, which beta scales,", epilogue.c, m, n, "[M,N]");
  require(epilogue.bias.size == n || (epilogue.bias.size == 0 && epilogue.bias.data == nullptr),
          "the bias has ", epilogue.bias.size, " elements; expected N = ", n);
}

void check_memory(const Problem& problem) {
  if (problem.a.rows == 0) return;
  const Epilogue& epilogue = problem.epilogue;
  const MatrixView d = problem.d;
  check_matrix("A", problem.a, 0);
  check_matrix("D", d, d.cols);
  require(!overlap(problem.a, d), "A and D overlap; a product cannot be computed in place");
  if (epilogue.bias.size != 0) check_pointer("the bias", epilogue.bias.data, epilogue.bias.dtype);
  if (epilogue.beta == 0) return;
  const MatrixView c = epilogue.c;
  check_matrix("C", c, 0);
  const bool in_place = c.data == d.data && c.dtype == d.dtype && c.cols == d.cols &&
                        (c.stride == d.stride || d.rows == 1);
  require(in_place || !overlap(c, d), "C and D overlap; expected separate memory, or C to be D");
}

}  // namespace nybble
