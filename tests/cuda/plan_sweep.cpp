// Times every candidate plan, as CSV: the data that the cost model is fitted to and judged by.
//
//     plan_sweep FORMAT TYPE PRECISION M[,M...] NxK[,NxK...] SLACK
//
// Plans whose estimate is more than SLACK times the best one's are left out.

#include <algorithm>
#include <iostream>
#include <iterator>
#include <sstream>
#include <vector>

#include "backend/cuda/plan_timer.hpp"
#include "backend/cuda/runtime.hpp"

namespace nybble::cuda {
namespace {

std::vector<std::int64_t> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ',' || c == 'x'; }, ' ');
  std::istringstream words(text);
  return {std::istream_iterator<std::int64_t>(words), {}};
}

void sweep(const Gpu& gpu, const PlanTimer& timer, std::int64_t tokens, double slack) {
  const Job job = timer.job(tokens);
  for (const EstimatedPlan& candidate : promising_plans(gpu.capabilities(), job, slack)) {
    const auto& [plan, estimate] = candidate;
    std::cout << job.b.format.name() << ',' << name_of(job.type) << ',' << job.b.rows << ','
              << job.b.cols << ',' << tokens << ',' << plan << ',' << plan.tiling.row_tiles.pieces()
              << ',' << timer.time(candidate, tokens) << ',' << estimate << '\n';
  }
}

void sweep_all(const std::vector<std::string>& words) {
  require(words.size() == 6, "usage: plan_sweep FORMAT TYPE PRECISION M[,M...] NxK[,NxK...] SLACK");
  const Precision precision = words[2] == "fast" ? Precision::fast : Precision::exact;
  const auto batches = numbers_in(words[3]);
  const auto sizes = numbers_in(words[4]);
  const Gpu gpu(0);
  std::cout << "format,type,n,k,m,plan,row_tiles,us,estimate\n";
  for (std::size_t i = 0; i + 1 < sizes.size(); i += 2) {
    const PlanTimer timer(gpu, {Format::parse(words[0]), sizes[i], sizes[i + 1]},
                          parse_dtype(words[1]), precision, std::ranges::max(batches));
    for (const std::int64_t tokens : batches) sweep(gpu, timer, tokens, std::stod(words[5]));
  }
}

}  // namespace
}  // namespace nybble::cuda

int main(int argc, char** argv) try {
  nybble::cuda::sweep_all({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
