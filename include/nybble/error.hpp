#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "nybble/export.h"

namespace nybble {

enum class ErrorKind : std::uint8_t {
  invalid_argument,
  bad_file,     ///< Missing, cut off or inconsistent.
  unsupported,  ///< Well formed, but of a kind that nybble does not handle.
  no_device,
  out_of_memory,
  device_failure,
};

/// What every function throws. The message names the cause; the library stays usable.
class NYBBLE_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace nybble
