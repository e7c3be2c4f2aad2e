// Errors, threads, devices and products.

#include <array>
#include <memory_resource>
#include <new>
#include <vector>

#include "api/c/boundary.hpp"
#include "build_config.hpp"
#include "nybble/matmul.hpp"

namespace nybble::c {
namespace {

static_assert(NYBBLE_DEVICE_FAILURE == 1 + static_cast<int>(ErrorKind::device_failure));
static_assert(NYBBLE_SILU == static_cast<int>(Activation::silu));
static_assert(NYBBLE_FAST == static_cast<int>(Precision::fast));

// Of fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

Problem to_problem(const nybble_problem& from) {
  sized(from, "problem");
  return {to_view(from.a, "A's type"),
          &given(from.b, "B")->value,
          {from.d.data, to_enum(from.d.type, DType::bf16, "D's type"), from.d.rows, from.d.cols,
           from.d.stride},
          {.alpha = from.alpha,
           .device_alpha = from.device_alpha,
           .beta = from.beta,
           .c = to_view(from.c, "C's type"),
           .bias = {from.bias.data, to_enum(from.bias.type, DType::bf16, "the bias's type"),
                    from.bias.size},
           .activation = to_enum(from.activation, Activation::silu, "the activation"),
           .gated = from.gated != 0},
          from.device_rows};
}

/// Returns `use(problems, options)` on their C++ forms, which stay on the stack if they are few.
template <class Use>
auto with_call(const nybble_problem* problems, std::size_t count, const nybble_options* options,
               const Use& use) {
  constexpr std::size_t kProblemsOnStack = 128;
  alignas(Problem) std::array<std::byte, kProblemsOnStack * sizeof(Problem)> stack;
  std::pmr::monotonic_buffer_resource arena(stack.data(), stack.size());
  std::pmr::vector<Problem> group(&arena);
  group.reserve(count);
  for (const nybble_problem& problem : given(problems, count, "the problem")) {
    group.push_back(to_problem(problem));
  }
  const nybble_options from =
      options != nullptr ? sized(*options, "options") : nybble_default_options();
  BorrowedContext context(&from.context);
  return use(group, Options{to_enum(from.precision, Precision::fast, "the precision"),
                            from.batch_invariant != 0,
                            context.get(),
                            {static_cast<std::byte*>(from.workspace), from.workspace_size}});
}

nybble_device_info describe(Device device) {
  const DeviceInfo info = device_info(device);
  nybble_device_info described{};
  copy_text(device.name(), described.name);
  copy_text(info.model, described.model);
  copy_text(info.path, described.path);
  described.cores = info.cores;
  return described;
}

}  // namespace

nybble_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    copy_text(error.what(), last_error);
    return static_cast<nybble_status>(1 + static_cast<int>(error.kind()));
  } catch (const std::bad_alloc&) {
    copy_text("out of host memory", last_error);
    return NYBBLE_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    copy_text(error.what(), last_error);
  } catch (...) {
    copy_text("an exception of unknown type", last_error);
  }
  return NYBBLE_OTHER_FAILURE;
}

extern "C" {

NYBBLE_API const char* nybble_last_error() { return last_error.data(); }
NYBBLE_API const char* nybble_version() { return kVersion; }

NYBBLE_API nybble_status nybble_set_num_threads(int count) {
  return guard([&] { set_num_threads(count); });
}

NYBBLE_API int nybble_num_threads() { return num_threads(); }

NYBBLE_API nybble_status nybble_devices(nybble_device_info* devices, size_t capacity,
                                        size_t* count) {
  return answer(count, [&] {
    const std::vector<Device> present = nybble::devices();
    const auto to = given(devices, std::min(capacity, present.size()), "the array of devices");
    std::ranges::transform(std::span(present).first(to.size()), to.begin(), describe);
    return present.size();
  });
}

NYBBLE_API nybble_status nybble_allocate(const char* device, size_t size, nybble_buffer** result) {
  return create(result, [&] { return Buffer(to_device(device), size); });
}

NYBBLE_API void* nybble_buffer_data(const nybble_buffer* buffer) {
  return buffer != nullptr ? buffer->value.data() : nullptr;
}

NYBBLE_API void nybble_buffer_free(nybble_buffer* buffer) { delete buffer; }

NYBBLE_API nybble_status nybble_copy(const char* device, void* to, const void* from, size_t size,
                                     const nybble_context* context) {
  return guard([&] { copy(to_device(device), to, from, size, BorrowedContext(context).get()); });
}

NYBBLE_API nybble_status nybble_synchronize(const char* device, const nybble_context* context) {
  return guard([&] { synchronize(to_device(device), BorrowedContext(context).get()); });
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

NYBBLE_API nybble_status nybble_kernel_name(const nybble_problem* problem,
                                            const nybble_options* options, char* name,
                                            size_t capacity) {
  return guard([&] {
    require(name != nullptr && capacity != 0, "there is no room for the kernel's name");
    with_call(problem, 1, options, [&](std::span<const Problem> group, const Options& how) {
      copy_text(kernel_name(group[0], how), {name, capacity});
    });
  });
}

}  // extern "C"

}  // namespace nybble::c
