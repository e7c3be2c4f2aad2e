#pragma once

#include "backend/xe/opencl.hpp"

namespace nybble::xe {

/// A queue on `xe:index`, in a context of its own. Throws `ErrorKind::no_device` with the reason.
Shared<cl_command_queue> open_queue(int index);

}  // namespace nybble::xe
