#include "nybble/matmul.hpp"

#include <algorithm>
#include <vector>

#include "api/backends.hpp"
#include "api/dispatch.hpp"
#include "api/problem_checks.hpp"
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

std::string distinct_kernels(const Backend& backend, std::span<const Problem> problems,
                             const Options& options) {
  const std::vector<std::string> names = backend.kernel_names(problems, options);
  std::string text;
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (std::find(names.begin(), name, *name) == name) text += (text.empty() ? "" : " + ") + *name;
  }
  return text;
}

void print_choice(const Backend& backend, std::span<const Problem> problems,
                  const Options& options) {
  const Problem& first = problems[0];
  print_once(
      concat(problems.size() > 1 ? concat("a group of ", problems.size(), ", the first ") : "",
             describe_product(first, first.m(), first.n(), first.k()), ": ",
             distinct_kernels(backend, problems, options)));
}

}  // namespace

void matmul(std::span<const Problem> problems, const Options& options) {
  if (problems.empty()) return;
  const Backend& backend = checked_backend(problems);
  for (const Problem& problem : problems) check_memory(problem);
  if (std::ranges::none_of(problems, has_rows)) return;
  if (is_verbose()) print_choice(backend, problems, options);
  dispatch(backend, problems, options);
}

std::size_t workspace_size(std::span<const Problem> problems, const Options& options) {
  return problems.empty() ? 0 : padded_workspace_size(checked_backend(problems), problems, options);
}

std::string kernel_name(std::span<const Problem> problems, const Options& options) {
  if (problems.empty()) return "none";
  const Backend& backend = checked_backend(problems);
  return std::ranges::any_of(problems, has_rows) ? distinct_kernels(backend, problems, options)
                                                 : "none";
}

}  // namespace nybble
