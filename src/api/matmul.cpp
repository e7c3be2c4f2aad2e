#include "nybble/matmul.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "api/dispatch.hpp"
#include "api/problem_checks.hpp"
#include "backend/problem.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

/// Checks the shapes of a group that is not empty, and finds its device.
const Backend& checked_backend(std::span<const Problem> problems) {
  for (const Problem& problem : problems) {
    check_shapes(problem);
    if (problem.device() != problems[0].device()) {
      fail(ErrorKind::invalid_argument, "a group has weights on ", problems[0].device().name(),
           " and on ", problem.device().name(), "; expected one device");
    }
  }
  return backend_for(problems[0].device());
}

bool has_rows(const Problem& problem) { return problem.m() != 0; }

void print_choice(const Backend& backend, const Problem& problem, const Options& options) {
  const std::string a =
      problem.scaled_a ? problem.scaled_a->format.name() : std::string(name_of(problem.a.dtype));
  print_once(concat(a, " x ", spec_of_b(problem).format.name(), " M=", problem.m(), " N=",
                    problem.n(), " K=", problem.k(), ": ", backend.kernel_name(problem, options)));
}

}  // namespace

void matmul(std::span<const Problem> problems, const Options& options) {
  if (problems.empty()) return;
  const Backend& backend = checked_backend(problems);
  for (const Problem& problem : problems) {
    check_memory(problem);
    if (is_verbose() && has_rows(problem)) print_choice(backend, problem, options);
  }
  if (std::ranges::any_of(problems, has_rows)) dispatch(backend, problems, options);
}

std::size_t workspace_size(std::span<const Problem> problems, const Options& options) {
  return problems.empty() ? 0 : padded_workspace_size(checked_backend(problems), problems, options);
}

std::string kernel_name(const Problem& problem, const Options& options) {
  const Backend& backend = checked_backend({&problem, 1});
  return has_rows(problem) ? backend.kernel_name(problem, options) : "none";
}

}  // namespace nybble
