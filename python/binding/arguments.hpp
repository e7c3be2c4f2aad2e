#pragma once

// What the functions that multiply have in common: their small arguments, results and launches.

#include <memory>
#include <string>

#include "array.hpp"
#include "bindings.hpp"
#include "nybble/matmul.hpp"

namespace nybble::python {

float number(const char* name, nb::handle given);
inline bool truth(nb::handle given) { return static_cast<bool>(nb::bool_(given)); }
/// `none` for None.
Activation activation_named(nb::handle given);
Options options_of(nb::handle precision, nb::handle batch_invariant);

/// Whether a number is given as an array, to be read when the kernel runs.
inline bool is_array(nb::handle number) {
  return !PyFloat_Check(number.ptr()) && nb::hasattr(number, "__dlpack_device__");
}
/// The one element of an array of that type. `rule` begins the error's message.
const void* scalar(Array& array, ElementType type, const char* rule);

/// An array that must be on `device`.
Array array_on(Device device, nb::handle object, const char* name);

template <class T>
const T& instance_of(nb::handle object, const char* name, const char* expected) {
  if (!nb::isinstance<T>(object)) {
    refuse(std::string(name) + " is of type " + nb::inst_name(object).c_str() + "; expected " +
           expected);
  }
  return nb::cast<const T&>(object);
}

/// An array that a call writes: the caller's `out`, or else a new one of the kind of `like`.
class Result {
 public:
  Result(const Array& like, Shape shape, ElementType type, nb::handle out = nb::none());

  [[nodiscard]] Array& array() { return array_; }
  /// For the caller, once the call is queued.
  [[nodiscard]] nb::object take() const;

 private:
  nb::object make(const Array& like, Shape shape, ElementType type, nb::handle out);

  nb::object foreign_;  ///< `like`, if its library can allocate only by adopting our memory.
  Array array_;
};

/// The float type that `dtype` names, or `otherwise` for None.
ElementType float_type(nb::handle dtype, ElementType otherwise);

/// Whether a call on `rows` rows of `x` should get its workspace from x's library.
bool borrows_workspace(const Array& x, std::int64_t rows, const Context& context);

/// Calls `run(options)` on the stream of `x`, without the GIL, and waits for it unless `ordered`.
/// On a GPU the caller's allocator knows the stream, and any graph that is being captured.
template <class Work, class Run>
void launch(const Work& work, const Array& x, std::int64_t rows, bool ordered, Options options,
            const Run& run) {
  options.context = x.context();
  std::shared_ptr<std::byte> workspace;
  if (borrows_workspace(x, rows, options.context)) {
    const std::size_t size = workspace_size(work, options);
    workspace = x.scratch(size);
    if (workspace) options.workspace = {workspace.get(), size};
  }
  without_gil([&] {
    run(work, options);
    if (!ordered || !x.is_ordered()) synchronize(x.device(), options.context);
  });
}

/// The same for a step that takes only a context.
template <class Step>
void launch_step(const Array& x, const Step& step) {
  const Context context = x.context();
  without_gil([&] {
    step(context);
    if (!x.is_ordered()) synchronize(x.device(), context);
  });
}

}  // namespace nybble::python
