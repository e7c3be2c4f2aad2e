// From Python's arguments to a `Problem`. Every step here is paid for on each call.

#include <nanobind/stl/string.h>

#include <algorithm>
#include <deque>
#include <ranges>
#include <tuple>
#include <vector>

#include "arguments.hpp"
#include "nybble/device_group.hpp"
#include "scaled.hpp"

namespace nybble::python {
namespace {

/// A tuple in the order of `nybble.Product`.
struct Arguments {
  nb::handle x, p, bias, out, dtype, alpha, beta, c, activation, gated, limit, rows, norm;

  static Arguments of(const nb::tuple& t) {
    return {t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10], t[11], t[12]};
  }
};

/// A problem, and the arrays that it points into.
class Call {
 public:
  Call(nb::handle x, nb::handle p) {
    if (is_scaled(p)) {
      problem_.scaled_b = scaled_b_.emplace(p, "p").view();
      scaled_b_->expect_shape(std::array{problem_.n(), problem_.k()});
    } else {
      problem_.b = &instance_of<PackedMatrix>(p, "p", "a PackedMatrix, from nybble.pack");
    }
    if (is_scaled(x)) {
      problem_.scaled_a = scaled_a_.emplace(x, "x").view();
    } else {
      problem_.a = floats_.emplace(x, "x").matrix();
    }
    this->x().expect_device(problem_.device());
    std::ranges::copy(this->x().shape(), shape_.begin());
    const Shape shape = shape_ending_in(problem_.k());
    scaled_a_ ? scaled_a_->expect_shape(shape) : this->x().expect_shape(shape);
  }

  explicit Call(const Arguments& given) : Call(given.x, given.p) {
    set_linear_terms(given);
    problem_.epilogue.activation = activation_named(given.activation);
    problem_.epilogue.gated = truth(given.gated);
    problem_.epilogue.limit = number("limit", given.limit);
    if (!given.rows.is_none()) {
      problem_.device_rows = static_cast<const std::int32_t*>(
          scalar(operand(rows_, given.rows, "rows"), ElementType::i32,
                 "rows must be an array of one int32"));
      if (given.out.is_none()) refuse("rows is given, but there is no out to hold the other rows");
    }
    if (!given.norm.is_none()) set_norm(given.norm);
    set_result(given.out, given.dtype);
  }

  /// Whether the problem points into a contiguous copy of an input, which ends with this object.
  [[nodiscard]] bool holds_copies() const {
    const auto copied = [](const auto& slot) { return slot && slot->is_copy(); };
    return copied(floats_) || copied(bias_) || copied(c_) || copied(scaled_a_) || copied(scaled_b_);
  }

  /// x, or its codes.
  [[nodiscard]] const Array& x() const { return scaled_a_ ? scaled_a_->codes() : floats_.value(); }
  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] bool is_ordered() {
    return x().is_ordered() &&
           (scaled_d_ ? scaled_d_->codes() : result_.value().array()).is_ordered();
  }
  [[nodiscard]] nb::object result() const { return result_ ? result_->take() : scaled_out_; }

 private:
  void set_linear_terms(const Arguments& given) {
    const auto& [alpha, beta, c, bias] = std::tie(given.alpha, given.beta, given.c, given.bias);
    Epilogue& epilogue = problem_.epilogue;
    if (is_array(alpha)) {
      epilogue.device_alpha =
          static_cast<const float*>(scalar(operand(alpha_, alpha, "alpha"), ElementType::f32,
                                           "alpha, if an array, must be one float32"));
    } else {
      epilogue.alpha = number("alpha", alpha);
    }
    epilogue.beta = c.is_none() ? 0 : 1;
    if (!beta.is_none()) epilogue.beta = number("beta", beta);
    if (epilogue.beta != 0 && c.is_none())
      refuse("beta is not 0, but there is no c for it to scale");
    if (!bias.is_none()) epilogue.bias = vector_of(operand(bias_, bias, "bias"), problem_.n());
    if (c.is_none()) return;
    Array& array = operand(c_, c, "c");
    const bool one_row = std::ranges::equal(array.shape(), std::array{problem_.n()});
    if (!one_row) array.expect_shape(shape_ending_in(problem_.n()));
    MatrixView& view = epilogue.c = array.matrix();
    if (one_row) view = {view.data, view.dtype, problem_.m(), view.cols, 0};
  }

  /// Takes a `nybble.RmsNorm`.
  void set_norm(nb::handle norm) {
    if (!nb::isinstance<nb::tuple>(norm) || nb::len(norm) != 3)
      refuse(std::string("norm is of type ") + nb::inst_name(norm).c_str() +
             "; expected an RmsNorm");
    problem_.norm = {vector_of(operand(norm_, norm[0], "the norm's weight"), problem_.k()),
                     number("epsilon", norm[1]), number("weight_offset", norm[2])};
  }

  /// `dtype` is a name or None.
  void set_result(nb::handle out, nb::handle dtype) {
    const Shape shape = shape_ending_in(problem_.epilogue.gated ? problem_.n() / 2 : problem_.n());
    if (is_scaled(out)) {
      scaled_out_ = nb::borrow(out);
      problem_.scaled_d = scaled_d_.emplace(out, "out", Array::Access::write).view();
      scaled_d_->expect_shape(shape);
      return;
    }
    const ElementType type = float_type(dtype, x().type());
    Array& d = result_.emplace(x(), shape, type, out).array();
    if (!dtype.is_none() && d.type() != type) {
      refuse(std::string("out holds ") + python_name(d.type()) + ", but out_dtype is " +
             nb::str(dtype).c_str());
    }
    problem_.d = d.matrix();
  }

  /// x's shape, with another last dimension. Valid until the next call.
  Shape shape_ending_in(std::int64_t last) {
    shape_.at(x().shape().size() - 1) = last;
    return {shape_.data(), x().shape().size()};
  }

  Array& operand(std::optional<Array>& slot, nb::handle object, const char* name) const {
    slot.emplace(object, name).expect_device(problem_.device());
    return *slot;
  }

  static VectorView vector_of(Array& array, std::int64_t size) {
    array.expect_shape(std::array{size});
    const MatrixView row = array.matrix();
    return {row.data, row.dtype, row.cols};
  }

  std::optional<Array> floats_, bias_, c_, alpha_, rows_, norm_;
  std::optional<Scaled> scaled_a_, scaled_b_, scaled_d_;
  std::optional<Result> result_;
  nb::object scaled_out_;
  std::array<std::int64_t, Array::kMaxRank> shape_{};
  Problem problem_;
};

const auto kMatmul = [](const auto& work, const Options& options) { matmul(work, options); };

nb::object multiply(const nb::tuple& arguments, nb::handle precision, nb::handle batch_invariant) {
  const Options options = options_of(precision, batch_invariant);
  Call call(Arguments::of(arguments));
  launch(call.problem(), call.x(), call.problem().m(), call.is_ordered(), options, kMatmul);
  return call.result();
}

std::string name_kernel(nb::handle x, nb::handle p, nb::handle precision,
                        nb::handle batch_invariant) {
  const Call call(x, p);
  Problem problem = call.problem();
  problem.d = {nullptr, problem.a.dtype, problem.m(), problem.n()};
  return kernel_name(problem, options_of(precision, batch_invariant));
}

/// Calls that run together. There is at least one.
struct Group {
  std::deque<Call> calls;
  std::vector<Problem> problems;

  explicit Group(const nb::list& each) {
    for (const nb::handle arguments : each)
      problems.push_back(
          calls.emplace_back(Arguments::of(nb::borrow<nb::tuple>(arguments))).problem());
  }

  /// The first problem that has a C, or a bias, stands for the others.
  [[nodiscard]] Problem pattern() const {
    Problem shared = problems[0];
    for (const Problem& problem : std::views::reverse(problems)) {
      if (problem.epilogue.c.data != nullptr) shared.epilogue.c = problem.epilogue.c;
      if (problem.epilogue.bias.data != nullptr) shared.epilogue.bias = problem.epilogue.bias;
    }
    return shared;
  }

  void expect_one_kind() const {
    const Problem shared = pattern();
    for (std::size_t i = 0; i < problems.size(); ++i) {
      if (fits_pattern(problems[i], shared)) continue;
      refuse("product " + std::to_string(i) +
             " differs from the others in more than its shape, alpha and beta; " +
             "members on the device share their types, formats, global scales and activation");
    }
  }

  /// The problems give the types and the bounds, and `members` all else.
  [[nodiscard]] DeviceGroup on_device(Array& members) const {
    const std::span<std::byte> bytes = members.bytes();
    if (bytes.size() % sizeof(GroupMember) != 0) {
      refuse("members has " + std::to_string(bytes.size()) + " bytes; expected records of " +
             std::to_string(sizeof(GroupMember)));
    }
    expect_one_kind();
    DeviceGroup group = {reinterpret_cast<const GroupMember*>(bytes.data()),
                         static_cast<std::int64_t>(bytes.size() / sizeof(GroupMember)), pattern()};
    for (const Problem& problem : problems) {
      const GroupMember member = GroupMember::of(problem);
      group.max_m = std::max<std::int64_t>(group.max_m, member.m);
      group.max_n = std::max<std::int64_t>(group.max_n, member.n);
      group.max_k = std::max<std::int64_t>({group.max_k, member.k, member.permuted_cols});
    }
    return group;
  }
};

nb::list multiply_group(const nb::list& each, nb::handle precision, nb::handle batch_invariant,
                        nb::handle members) {
  const Options options = options_of(precision, batch_invariant);
  Group group(each);
  const Array& x = group.calls[0].x();
  const bool ordered = std::ranges::all_of(group.calls, &Call::is_ordered);
  if (members.is_none()) {
    launch(std::span<const Problem>(group.problems), x, kMaxDimension, ordered, options, kMatmul);
  } else {
    Array table = array_on(x.device(), members, "members");
    launch(group.on_device(table), x, kMaxDimension, ordered, options, kMatmul);
  }
  nb::list results;
  for (const Call& call : group.calls) results.append(call.result());
  return results;
}

nb::bytes describe_members(const nb::list& each) {
  const Group group(each);
  group.expect_one_kind();
  if (std::ranges::any_of(group.calls, &Call::holds_copies))
    refuse("a member cannot point into an array whose rows are not contiguous and evenly spaced");
  std::vector<GroupMember> members(group.problems.size());
  std::ranges::transform(group.problems, members.begin(), GroupMember::of);
  return nb::bytes(members.data(), members.size() * sizeof(GroupMember));
}

}  // namespace

void bind_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", multiply, nb::arg(), any, any);
  module.def("kernel_name", name_kernel, any, any, any, any);
  module.def("grouped_matmul", multiply_group, nb::arg(), any, any, any);
  module.def("group_members", describe_members);
}

}  // namespace nybble::python
