#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "array.hpp"
#include "bindings.hpp"
#include "nybble/error.hpp"

namespace nybble::python {
namespace {

constexpr std::array kErrorKinds = {"invalid_argument", "bad_file",      "unsupported",
                                    "no_device",        "out_of_memory", "device_failure"};

void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a file's bytes.
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    const char* kind = kErrorKinds.at(static_cast<std::size_t>(error.kind()));
    PyErr_SetObject(static_cast<PyObject*>(type), nb::make_tuple(message, kind).ptr());
  }
}

nb::list describe_devices() {
  nb::list described;
  for (const Device device : devices()) {
    const DeviceInfo info = device_info(device);
    described.append(nb::make_tuple(device.name(), info.model, info.path, info.cores));
  }
  return described;
}

nb::tuple describe_build() {
  const BuildInfo info = build_info();
  return nb::make_tuple(info.version, info.cpu_paths, info.cuda_architectures,
                        info.tuned_gpu_kernels, info.xe_architectures);
}

void set_threads(nb::handle count) {
  int value = 0;
  if (!nb::try_cast(count, value))
    refuse(std::string("count is ") + nb::repr(count).c_str() + "; expected a number of threads");
  set_num_threads(value);
}

void bind(nb::module_& module) {
  hooks();  // Imported now, because importing while threads race to a first call could deadlock.
  nb::object error_type = nb::module_::import_("nybble._error").attr("Error");
  nb::register_exception_translator(translate, error_type.release().ptr());
  // Weights that a framework's globals still hold at exit are no fault of ours.
  nb::set_leak_warnings(false);

  module.def("devices", describe_devices);
  module.def("build_info", describe_build);
  module.def("best_device", [] { return best_device().name(); }, "The first GPU, or else 'cpu'.");
  module.def("num_threads", num_threads, "The number of CPU threads that a call may use.");
  module.def("set_num_threads", set_threads, nb::arg("count").none(),
             "Sets the number of CPU threads. 0 restores the default, one for each CPU.");
  bind_weights(module);
  bind_scaled(module);
  bind_matmul(module);
  bind_experts(module);
}

}  // namespace
}  // namespace nybble::python

NB_MODULE(_core, module) { nybble::python::bind(module); }
