#include "api/dispatch.hpp"

#include <cstdlib>
#include <iostream>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>

#include "backend/problem.hpp"
#include "support/fail.hpp"

namespace nybble {

std::span<std::byte> aligned_workspace(std::span<std::byte> given, std::size_t needed) {
  require(given.data() != nullptr, "the workspace is null, but has a size");
  require(given.size() >= needed, "the workspace has ", given.size(), " bytes; expected at least ",
          needed, ", as workspace_size says");
  void* start = given.data();
  std::size_t space = given.size();
  std::align(Buffer::kAlignment, 0, start, space);
  return given.last(space);
}

bool is_verbose() {
  static const bool verbose = [] {
    const char* value = std::getenv("NYBBLE_VERBOSE");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return verbose;
}

std::string describe_product(const Problem& kind, std::int64_t m, std::int64_t n, std::int64_t k) {
  const std::string a =
      kind.scaled_a ? kind.scaled_a->format.name() : std::string(name_of(kind.a.dtype));
  return concat(a, " x ", spec_of_b(kind).format.name(), " M=", m, " N=", n, " K=", k);
}

void print_once(const std::string& line) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::scoped_lock lock(mutex);
  if (printed.insert(line).second) std::cerr << concat("nybble: ", line, '\n');
}

}  // namespace nybble
