#include "backend/backend.hpp"

#include "support/fail.hpp"

namespace nybble::cpu {

const Backend& backend() { fail(ErrorKind::no_device, "this build holds no CPU kernels"); }

std::vector<std::string> built_paths() { return {}; }

}  // namespace nybble::cpu
