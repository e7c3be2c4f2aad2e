// Products, and their block-scaled operands.

#include <array>
#include <bit>
#include <memory_resource>
#include <optional>
#include <vector>

#include "api/c/boundary.hpp"
#include "api/regions.hpp"
#include "format/scaled_view.hpp"
#include "nybble/device_group.hpp"

namespace nybble::c {
namespace {

static_assert(NYBBLE_CLAMPED_SWIGLU == static_cast<int>(Activation::clamped_swiglu));
static_assert(NYBBLE_FAST == static_cast<int>(Precision::fast));
static_assert(NYBBLE_SCALE_TORCHAO == static_cast<int>(ScaleRule::torchao));

/// What `nybble_scaled::parsed` holds, since reading names would cost more than a small product.
struct Parsed {
  std::int32_t code, bits, group, scale, scale_rows, device_kind, device_index, mark;

  static constexpr std::int32_t kMark = 0x6E796231;
};

MutableScaledView to_scaled(const nybble_scaled& from) {
  const auto parsed = std::bit_cast<Parsed>(from.parsed);
  require(parsed.mark == Parsed::kMark, "a nybble_scaled is not from nybble_describe_scaled");
  return {{to_enum(parsed.code, Code::e5m2, "the code"), parsed.bits, parsed.group,
           to_enum(parsed.scale, Scale::e8m0, "the scale"), Offset::none, parsed.scale_rows},
          from.codes,
          from.scales,
          from.rows,
          from.cols,
          from.stride,
          to_enum(from.layout, ScaleLayout::swizzled, "the layout of the scales"),
          {from.global_scale, from.device_global_scale, from.global_divides != 0},
          {to_enum(parsed.device_kind, DeviceKind::xe, "the device"), parsed.device_index}};
}

std::optional<MutableScaledView> if_given(const nybble_scaled* from) {
  return from != nullptr ? std::optional(to_scaled(*from)) : std::nullopt;
}

void check_description(const ScaledView& view) {
  check_scaling("the matrix", view);
  check_size("the matrix", view.rows, view.cols);
}

Problem to_problem(const nybble_problem& from) {
  sized(from, "problem");
  const RmsNorm norm = {to_view(from.norm_weight, "the type of the norm's weight"),
                        from.norm_epsilon, from.norm_weight_offset};
  const bool has_norm = norm.weight.data != nullptr || norm.weight.size != 0;
  return {to_view(from.a, "A's type"),
          from.b != nullptr ? &from.b->value : nullptr,
          to_view(from.d, "D's type"),
          {from.alpha, from.device_alpha, from.beta, to_view(from.c, "C's type"),
           to_view(from.bias, "the bias's type"), to_activation(from.activation), from.gated != 0,
           from.limit},
          from.device_rows,
          has_norm ? std::optional(norm) : std::nullopt,
          if_given(from.scaled_a),
          if_given(from.scaled_b),
          if_given(from.scaled_d)};
}

/// Returns `use(problems, options)` on their C++ forms, which stay on the stack if they are few.
template <class Use>
auto with_call(const nybble_problem* problems, std::size_t count, const nybble_options* options,
               const Use& use) {
  constexpr std::size_t kProblemsOnStack = 64;
  alignas(Problem) std::array<std::byte, kProblemsOnStack * sizeof(Problem)> stack;
  std::pmr::monotonic_buffer_resource arena(stack.data(), stack.size());
  std::pmr::vector<Problem> group(&arena);
  group.reserve(count);
  for (const nybble_problem& problem : given(problems, count, "the problem")) {
    group.push_back(to_problem(problem));
  }
  return with_options(options, [&](const Options& how) { return use(group, how); });
}

DeviceGroup to_group(const nybble_device_group* group) {
  const nybble_device_group& from = *given(group, "the group");
  return {reinterpret_cast<const GroupMember*>(from.members),
          from.count,
          to_problem(*given(from.pattern, "the group's pattern")),
          from.max_m,
          from.max_n,
          from.max_k};
}

void copy_name(const std::string& kernel, char* name, std::size_t capacity) {
  require(name != nullptr && capacity != 0, "there is no room for the kernel's name");
  copy_text(kernel, {name, capacity});
}

}  // namespace

extern "C" {

NYBBLE_API nybble_status nybble_describe_scaled(const char* format, const char* device,
                                                int64_t rows, int64_t cols, nybble_scaled* result) {
  return answer(result, [&] {
    const ScaledView view = {.format = Format::parse(given(format, "the format")),
                             .rows = rows,
                             .cols = cols,
                             .stride = 0,
                             .device = to_device(device)};
    check_description(view);
    const Format& kind = view.format;
    return nybble_scaled{
        nullptr,
        nullptr,
        rows,
        cols,
        view.row_bytes(),
        NYBBLE_SCALES_PLAIN,
        0,
        1,
        nullptr,
        {static_cast<int>(kind.code), kind.bits, kind.group, static_cast<int>(kind.scale),
         kind.scale_rows, static_cast<int>(view.device.kind), view.device.index, Parsed::kMark}};
  });
}

NYBBLE_API nybble_status nybble_scales_size(const nybble_scaled* matrix, size_t* size) {
  return answer(size, [&] {
    const ScaledView view = to_scaled(*given(matrix, "the matrix"));
    check_description(view);
    return view.scale_count() * view.format.scale_bytes();
  });
}

NYBBLE_API nybble_status nybble_quantize_into(const nybble_matrix* from, const nybble_scaled* to,
                                              int32_t scale_rule, const nybble_context* context) {
  return guard([&] {
    quantize_into(to_view(*given(from, "the matrix of floats"), "the floats' type"),
                  to_scaled(*given(to, "the result")),
                  to_enum(scale_rule, ScaleRule::torchao, "the scale rule"),
                  BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_find_global_scale(const nybble_matrix* floats,
                                                  const nybble_scaled* kind, float* to,
                                                  const nybble_context* context) {
  return guard([&] {
    const ScaledView view = to_scaled(*given(kind, "the block-scaled matrix"));
    find_global_scale(view.device,
                      to_view(*given(floats, "the matrix of floats"), "the floats' type"),
                      view.format, to, BorrowedContext(context).get());
  });
}

NYBBLE_API nybble_status nybble_matmul(const nybble_problem* problems, size_t count,
                                       const nybble_options* options) {
  return guard([&] {
    with_call(problems, count, options,
              [](std::span<const Problem> group, const Options& how) { matmul(group, how); });
  });
}

NYBBLE_API nybble_status nybble_workspace_size(const nybble_problem* problems, size_t count,
                                               const nybble_options* options, size_t* size) {
  return answer(size, [&] {
    return with_call(problems, count, options,
                     [](std::span<const Problem> group, const Options& how) {
                       return workspace_size(group, how);
                     });
  });
}

NYBBLE_API nybble_status nybble_kernel_name(const nybble_problem* problems, size_t count,
                                            const nybble_options* options, char* name,
                                            size_t capacity) {
  return guard([&] {
    with_call(problems, count, options, [&](std::span<const Problem> group, const Options& how) {
      copy_name(kernel_name(group, how), name, capacity);
    });
  });
}

NYBBLE_API nybble_status nybble_group_member_of(const nybble_problem* problem,
                                                nybble_group_member* member) {
  return answer(member, [&] {
    return std::bit_cast<nybble_group_member>(
        GroupMember::of(to_problem(*given(problem, "the problem"))));
  });
}

NYBBLE_API nybble_status nybble_matmul_device_group(const nybble_device_group* group,
                                                    const nybble_options* options) {
  return guard(
      [&] { with_options(options, [&](const Options& how) { matmul(to_group(group), how); }); });
}

NYBBLE_API nybble_status nybble_device_group_workspace_size(const nybble_device_group* group,
                                                            const nybble_options* options,
                                                            size_t* size) {
  return answer(size, [&] {
    return with_options(options,
                        [&](const Options& how) { return workspace_size(to_group(group), how); });
  });
}

NYBBLE_API nybble_status nybble_device_group_kernel_name(const nybble_device_group* group,
                                                         const nybble_options* options, char* name,
                                                         size_t capacity) {
  return guard([&] {
    with_options(options, [&](const Options& how) {
      copy_name(kernel_name(to_group(group), how), name, capacity);
    });
  });
}

}  // extern "C"

}  // namespace nybble::c
