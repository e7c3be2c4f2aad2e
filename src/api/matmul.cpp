#include "nybble/matmul.hpp"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <mutex>
#include <set>

#include "api/backends.hpp"
#include "api/problem_checks.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// Checks the shapes of a group that is not empty, and finds its device.
const Backend& checked_backend(std::span<const Problem> problems) {
  for (const Problem& problem : problems) {
    check_shapes(problem);
    if (problem.b->device() != problems[0].b->device()) {
      fail(ErrorKind::invalid_argument, "a group has weights on ", problems[0].b->device().name(),
           " and on ", problem.b->device().name(), "; expected one device");
    }
  }
  return backend_for(problems[0].b->device());
}

/// Includes room to align the caller's pointer.
std::size_t group_workspace_size(const Backend& backend, std::span<const Problem> problems,
                                 const Options& options) {
  std::size_t size = 0;
  for (const Problem& problem : problems) {
    size = std::max(size, backend.workspace_size(problem, options));
  }
  return size + Buffer::kAlignment;
}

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

void print_choice_once(const Backend& backend, const Problem& problem, const Options& options) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::string line =
      concat("nybble: ", name_of(problem.a.dtype), " x ", problem.b->spec().format.name(),
             " M=", problem.a.rows, " N=", problem.b->rows(), " K=", problem.b->cols(), ": ",
             backend.kernel_name(problem, options), '\n');
  const std::scoped_lock lock(mutex);
  if (printed.insert(line).second) std::cerr << line;
}

}  // namespace

void matmul(std::span<const Problem> problems, const Options& options) {
  if (problems.empty()) return;
  const Backend& backend = checked_backend(problems);
  std::ranges::for_each(problems, check_memory);
  Options checked = options;
  if (!options.workspace.empty()) {
    checked.workspace =
        aligned_workspace(options.workspace, group_workspace_size(backend, problems, options));
  }
  for (const Problem& problem : problems) {
    if (problem.a.rows == 0) continue;
    if (is_verbose()) print_choice_once(backend, problem, checked);
    backend.matmul(problem, checked);
  }
}

std::size_t workspace_size(std::span<const Problem> problems, const Options& options) {
  return problems.empty() ? 0 : group_workspace_size(checked_backend(problems), problems, options);
}

std::string kernel_name(const Problem& problem, const Options& options) {
  const Backend& backend = checked_backend({&problem, 1});
  return problem.a.rows == 0 ? "none" : backend.kernel_name(problem, options);
}

}  // namespace nybble
