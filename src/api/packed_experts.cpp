#include "nybble/experts.hpp"

#include "api/problem_checks.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

std::string describe(const MatrixSpec& spec) {
  return concat(spec.format.name(), " [", spec.rows, ",", spec.cols, "]",
                spec.permuted_cols != 0 ? concat(" in an order of ", spec.permuted_cols) : "",
                spec.row_factor == RowFactor::multiplies ? " with a global scale" : "",
                spec.row_factor == RowFactor::divides ? " with a global divisor" : "");
}

}  // namespace

std::size_t PackedExperts::stride_of(const MatrixSpec& spec, Device device) {
  return round_up(packed_size(spec, device), Buffer::kAlignment);
}

PackedExperts::PackedExperts(const MatrixSpec& spec, std::int64_t count, Device device,
                             std::span<const std::byte> memory)
    : first_(spec, device, memory), count_(count), stride_(stride_of(spec, device)) {
  check_expert_count(count);
  require(memory.size() / stride_ >= static_cast<std::size_t>(count), "the experts' memory has ",
          memory.size(), " bytes; expected at least ", count, " times ", stride_);
}

PackedMatrix PackedExperts::operator[](std::int64_t expert) const {
  require(expert >= 0 && expert < count_, "there is no expert ", expert, "; expected 0 to ",
          count_ - 1);
  return {spec(), device(), {data() + (expert * stride_), stride_}};
}

PackedExperts pack(std::span<const QuantizedMatrix> experts, Device device,
                   const Context& context) {
  check_expert_count(std::ssize(experts));
  const MatrixSpec& spec = experts[0].spec();
  for (std::size_t expert = 1; expert < experts.size(); ++expert) {
    if (experts[expert].spec() == spec) continue;
    fail(ErrorKind::invalid_argument, "expert ", expert, " is ", describe(experts[expert].spec()),
         " and expert 0 is ", describe(spec), "; expected them alike");
  }
  const std::size_t stride = PackedExperts::stride_of(spec, device);
  const Buffer buffer(device, experts.size() * stride, context);
  const std::span memory(static_cast<std::byte*>(buffer.data()), buffer.size());
  for (std::size_t expert = 0; expert < experts.size(); ++expert) {
    pack_into(experts[expert], device, memory.subspan(expert * stride, stride), context);
  }
  PackedExperts packed(spec, std::ssize(experts), device, memory);
  packed.owned_ = buffer;
  return packed;
}

}  // namespace nybble
