#pragma once

#include <nanobind/nanobind.h>

namespace nybble::python {

void bind_weights(nanobind::module_& module);
void bind_state(nanobind::module_& module);
void bind_scaled(nanobind::module_& module);
void bind_matmul(nanobind::module_& module);
void bind_experts(nanobind::module_& module);

/// Returns `work()`, which other Python threads may run beside.
template <class Work>
auto without_gil(const Work& work) {
  const nanobind::gil_scoped_release unlocked;
  return work();
}

}  // namespace nybble::python
