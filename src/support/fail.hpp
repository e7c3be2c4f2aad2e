#pragma once

#include <sstream>
#include <string>

#include "nybble/error.hpp"

namespace nybble {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

/// Checks an argument. The parts are evaluated either way, so keep them cheap on hot paths.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorKind::invalid_argument, parts...);
}

}  // namespace nybble
