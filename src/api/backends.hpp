#pragma once

#include "backend/backend.hpp"
#include "nybble/device.hpp"

namespace nybble {

/// Throws `ErrorKind::no_device`, with the reason, if the device is absent.
const Backend& backend_for(Device device);

}  // namespace nybble
