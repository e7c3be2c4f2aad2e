#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tuple>
#include <type_traits>

#include "backend/xe/session.hpp"

namespace nybble::xe {

/// Work-groups in two dimensions, and the work-items of each.
struct Groups {
  std::int64_t x = 1;
  std::int64_t y = 1;
  int items = STEP_ITEMS;
};

/// A kernel argument that points to further memory, which the driver cannot know of.
struct Indirect {
  const void* address;
};

/// Memory and kernels on an in-order command queue, which this does not own.
class Queue {
 public:
  /// Throws unless the queue is in order, and on a device that the back end can use.
  explicit Queue(cl_command_queue queue);

  [[nodiscard]] Session& session() const { return *session_; }

  // As in `Backend`.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const;
  [[nodiscard]] std::shared_ptr<void> borrow(std::size_t size) const;
  void copy(void* to, const void* from, std::size_t size) const;
  void finish() const;

  /// A pointer fills an ADDRESS of the kernel's, and a tuple as many parameters as it has.
  template <class... Arguments>
  void launch(const Program& program, const char* name, Groups groups,
              const Arguments&... arguments) const {
    Kernel& kernel = session_->kernel(program, name);
    const std::scoped_lock lock(kernel.mutex);
    Binder binder{*session_, kernel.handle.get()};
    (binder.bind(arguments), ...);
    enqueue(kernel.handle.get(), groups);
  }

 private:
  struct Binder {
    const Session& session;
    cl_kernel kernel;
    cl_uint index = 0;

    void bind_bytes(const void* value, std::size_t size);
    void bind_address(const void* address);
    void bind(Indirect indirect);

    template <class... Parts>
    void bind(const std::tuple<Parts...>& parts) {
      std::apply([this](const auto&... part) { (this->bind(part), ...); }, parts);
    }
    template <class Value>
    void bind(const Value& value) {
      if constexpr (std::is_pointer_v<Value>) {
        bind_address(value);
      } else {
        bind_bytes(&value, sizeof value);
      }
    }
  };

  void enqueue(cl_kernel kernel, Groups groups) const;
  [[nodiscard]] bool is_device_memory(const void* address) const;
  [[nodiscard]] cl_mem_flags size_flags() const;

  cl_command_queue queue_;
  Session* session_;
};

}  // namespace nybble::xe
