// Errors, threads and devices.

#include <array>
#include <new>
#include <vector>

#include "api/c/boundary.hpp"
#include "build_config.hpp"

namespace nybble::c {
namespace {

static_assert(NYBBLE_DEVICE_FAILURE == 1 + static_cast<int>(ErrorKind::device_failure));

// Of fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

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

NYBBLE_API nybble_status nybble_share_opencl_buffer(void* memory, nybble_buffer** result) {
  return create(result, [&] { return Buffer::of_opencl(memory); });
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

}  // extern "C"

}  // namespace nybble::c
