#include "timing/operands.hpp"

#include <algorithm>
#include <utility>

#include "nybble/error.hpp"
#include "timing/rig.hpp"

namespace nybble::cli {
namespace {

VectorView vector_of(const DeviceMatrix& row) {
  return {row.view().data, row.view().dtype, row.view().cols};
}

ScaledView checked_view(const QuantizedMatrix& matrix) {
  if (const auto view = view_of(matrix)) return *view;
  throw Error(ErrorKind::invalid_argument,
              "B is " + matrix.format().name() + "; unpacked, expected nvfp4, an MX format or fp8");
}

/// Lays the matrix out on the host as `to` describes it, and copies that to `to`.
void upload(const QuantizedMatrix& matrix, const MutableScaledView& to) {
  const ScaledView from = checked_view(matrix);
  const Buffer image(Device{}, scaled_bytes(to));
  for (std::int64_t row = 0; row < to.rows; ++row)
    copy_scaled_row(from, row, placed(to, image.data()), row);
  copy(to.device, to.codes, image.data(), image.size());
}

OperandType any_type(std::string_view name) {
  try {
    return {parse_dtype(name)};
  } catch (const Error& not_a_float) {
    try {
      return {.format = Format::parse(name)};
    } catch (const Error&) {
      throw Error(ErrorKind::invalid_argument,
                  std::string(not_a_float.what()) + ", or a format such as nvfp4 or mxfp8");
    }
  }
}

}  // namespace

OperandType OperandType::parse(std::string_view name) {
  const OperandType type = any_type(name);
  if (type.format && (!is_block_scaled(*type.format) || type.format->scale_rows != 1)) {
    throw Error(ErrorKind::invalid_argument,
                "found " + type.name() +
                    "; expected floats, or small-float codes with scales for each row, such as "
                    "nvfp4, mxfp8 or fp8-g128");
  }
  return type;
}

OperandType Recipe::d_type(Device device) const {
  OperandType type = d.value_or(OperandType{a_type(device).dtype});
  if (!type.format && (d_scale || norm_constant)) {
    throw Error(
        ErrorKind::invalid_argument,
        "--d-scale and --norm-constant are for a block-scaled D, but --d is " + type.name());
  }
  if (type.format && d_scale) type.format->scale = *d_scale;
  return type;
}

MutableScaledView Recipe::scaled_shape(const Format& format, std::int64_t rows, std::int64_t cols,
                                       Device device) const {
  const bool swizzled = !plain_scales && format.scale_bytes() == 1;
  return {.format = format,
          .rows = rows,
          .cols = cols,
          .layout = swizzled ? ScaleLayout::swizzled : ScaleLayout::plain,
          .device = device};
}

Operands::Operands(Device device, const MatrixSpec& b, Member member, const Recipe& recipe,
                   std::uint64_t seed)
    : epilogue_{.alpha = member.alpha,
                .beta = member.beta,
                .activation = recipe.activation,
                .gated = recipe.gated} {
  const OperandType a = recipe.a_type(device);
  const OperandType d = recipe.d_type(device);
  a_ = DeviceMatrix::gaussian(device, a.dtype, member.m, b.cols, 4 * seed);
  if (a.format) {
    const DeviceMatrix floats =
        std::exchange(a_, DeviceMatrix(recipe.scaled_shape(*a.format, member.m, b.cols, device)));
    quantize_into(floats.view(), a_.scaled().value());
    synchronize(device);
  }
  c_ = DeviceMatrix::gaussian(device, recipe.c.value_or(d.dtype), member.beta != 0 ? member.m : 0,
                              b.rows, (4 * seed) + 1);
  if (recipe.bias) bias_ = DeviceMatrix::gaussian(device, d.dtype, 1, b.rows, (4 * seed) + 2);
  if (recipe.norm) norm_ = DeviceMatrix::gaussian(device, a.dtype, 1, b.cols, (4 * seed) + 3);
  const std::int64_t cols = recipe.gated ? b.rows / 2 : b.rows;
  if (d.format) {
    MutableScaledView shape = recipe.scaled_shape(*d.format, member.m, cols, device);
    shape.global = {.value = recipe.norm_constant.value_or(1), .divides = true};
    d_ = DeviceMatrix(shape);
  } else {
    d_ = {device, d.dtype, member.m, cols};
  }
  d_.poison();
}

Problem Operands::problem() const {
  Problem problem = {.a = a_.view(),
                     .d = d_.view(),
                     .epilogue = epilogue_,
                     .scaled_a = a_.scaled(),
                     .scaled_d = d_.scaled()};
  problem.epilogue.c = c_.view();
  problem.epilogue.bias = vector_of(bias_);
  if (norm_.view().cols != 0) problem.norm = {vector_of(norm_)};
  return problem;
}

Operands Operands::sample() const {
  Operands host = *this;
  for (DeviceMatrix* matrix : {&host.a_, &host.c_, &host.bias_, &host.norm_, &host.d_})
    *matrix = matrix->sample();
  return host;
}

Weights::Weights(std::vector<QuantizedMatrix> group, Device device, std::size_t rotation_bytes,
                 const Recipe& recipe)
    : group_(std::move(group)) {
  const auto shape_of = [&](const QuantizedMatrix& matrix) {
    MutableScaledView shape =
        recipe.scaled_shape(matrix.format(), matrix.rows(), matrix.cols(), device);
    shape.global = checked_view(matrix).global;
    return shape;
  };
  std::vector<std::size_t> offsets = {0};
  for (const QuantizedMatrix& matrix : group_) {
    offsets.push_back(offsets.back() + aligned(recipe.unpacked_b
                                                   ? scaled_bytes(shape_of(matrix))
                                                   : packed_size(matrix.spec(), device)));
  }
  const std::size_t copy_bytes = offsets.back();
  copies_ = copies_for(copy_bytes, rotation_bytes);
  memory_ = Buffer(device, copies_ * copy_bytes);

  for (int copy = 0; copy < copies_; ++copy) {
    for (std::size_t i = 0; i < group_.size(); ++i) {
      const std::span place(
          static_cast<std::byte*>(memory_.data()) + (copy * copy_bytes) + offsets[i],
          offsets[i + 1] - offsets[i]);
      if (recipe.unpacked_b) {
        const MutableScaledView view = placed(shape_of(group_[i]), place.data());
        if (copy == 0) upload(group_[i], view);
        unpacked_.push_back(view);
      } else {
        packed_.push_back(copy == 0 ? pack_into(group_[i], device, place)
                                    : PackedMatrix(group_[i].spec(), device, place));
      }
    }
  }
  replicate(device, memory_, copy_bytes);
}

void Weights::bind(Problem& problem, int copy, std::size_t member) const {
  const std::size_t index = (copy * group_.size()) + member;
  if (packed_.empty()) {
    problem.scaled_b = unpacked_[index];
  } else {
    problem.b = &packed_[index];
  }
}

DeviceGroups::DeviceGroups(const std::vector<std::vector<Problem>>& calls) {
  for (const std::vector<Problem>& problems : calls) {
    DeviceGroup& group =
        groups_.emplace_back(DeviceGroup{nullptr, std::ssize(problems), problems[0]});
    std::vector<GroupMember> members;
    for (const Problem& problem : problems) {
      if (!fits_pattern(problem, group.pattern)) {
        throw Error(ErrorKind::invalid_argument,
                    "--device-group takes no --rms-norm, and with --unpacked no --quantize");
      }
      members.push_back(GroupMember::of(problem));
      group.max_m = std::max(group.max_m, problem.m());
      group.max_n = std::max(group.max_n, problem.n());
      group.max_k = std::max(group.max_k, problem.k());
    }
    const Device device = group.pattern.device();
    const Buffer& table = tables_.emplace_back(device, members.size() * sizeof(GroupMember));
    copy(device, table.data(), members.data(), table.size());
    group.members = static_cast<const GroupMember*>(table.data());
  }
}

}  // namespace nybble::cli
