#pragma once

#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "backend/xe/opencl.hpp"
#include "backend/xe/plan.hpp"

namespace nybble::xe {

Capabilities capabilities_of(cl_device_id device);
/// `choose_architecture`, for this process and this build.
Architecture architecture_of(const Capabilities& device);

/// A kernel keeps its arguments, so one thread at a time sets them and enqueues it.
struct Kernel {
  Shared<cl_kernel> handle;
  std::mutex mutex;
};

/// One device in one OpenCL context, and the programs that have been built there.
class Session {
 public:
  /// The session lasts, and keeps the context, until the process ends.
  static Session& of(cl_context context, cl_device_id device);

  Session(cl_context context, cl_device_id device);

  [[nodiscard]] cl_context context() const { return context_; }
  [[nodiscard]] cl_device_id device() const { return device_; }
  [[nodiscard]] bool is_gpu() const { return capabilities_.is_gpu; }
  [[nodiscard]] Architecture architecture() const { return architecture_; }
  [[nodiscard]] const Usm& usm() const { return usm_; }

  /// `CL_MEM_TYPE_UNKNOWN_INTEL` for what the context does not know as unified shared memory.
  [[nodiscard]] cl_unified_shared_memory_type_intel memory_type(const void* pointer) const;
  /// Throws unless kernels can reach this address and, in a buffer, `size` bytes from it.
  void require_memory(const void* address, std::size_t size = 0) const;

  /// Null if the driver refuses it, as it does a binary for another device of the architecture.
  [[nodiscard]] Shared<cl_program> load(std::string_view binary) const;
  /// Builds a program unless that has been done.
  void prepare(const Program& program);
  /// `name` is a literal.
  Kernel& kernel(const Program& program, const char* name);

 private:
  [[nodiscard]] bool reaches(const void* pointer) const;
  cl_program built(const Program& program);
  [[nodiscard]] Shared<cl_program> compile(const Program& program,
                                           const std::string& options) const;

  cl_context context_;
  cl_device_id device_;
  Capabilities capabilities_;
  Architecture architecture_;
  Usm usm_;
  std::mutex mutex_;
  std::map<Program, Shared<cl_program>> programs_;
  std::map<std::pair<Program, std::string_view>, Kernel> kernels_;
};

}  // namespace nybble::xe
