#include <algorithm>
#include <array>
#include <limits>

#include "backend/cuda/cost_model.hpp"
#include "backend/cuda/plan.hpp"

namespace nybble::cuda {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Among a job's candidates, a row's bits depend on how K is cut and on nothing else.
constexpr int kCuts = kMaxKTeams * kMaxSplits;
int cut_of(const Plan& plan) {
  return ((plan.tiling.splits - 1) * kMaxKTeams) + plan.tiling.k_teams - 1;
}

/// The one cut for every M: that which loses least where it does worst.
int invariant_cut(const Capabilities& gpu, const Job& job) {
  std::array<double, kCuts> worst_loss{};
  for (const int tokens : {1, 64, 2048}) {
    const Job sample{.b = job.b,
                     .type = job.type,
                     .tokens = tokens,
                     .batch_invariant = true,
                     .members = job.members};
    std::array<double, kCuts> times{};
    times.fill(kNever);
    const auto note = [&](const Plan& plan) {
      times[cut_of(plan)] = std::min(times[cut_of(plan)], estimate_time(gpu, sample, plan));
    };
    for_each_candidate(gpu, sample, std::cref(note));
    const double best = std::ranges::min(times);
    for (int cut = 0; cut < kCuts; ++cut)
      worst_loss[cut] = std::max(worst_loss[cut], times[cut] / best);
  }
  return static_cast<int>(std::ranges::min_element(worst_loss) - worst_loss.begin());
}

}  // namespace

Plan choose(const Capabilities& gpu, const Job& job) {
  const int cut = job.batch_invariant ? invariant_cut(gpu, job) : 0;
  Plan best = plain_plan(job);
  double best_time = kNever;
  const auto consider = [&](const Plan& plan) {
    if (job.batch_invariant && cut_of(plan) != cut) return;
    if (const double time = estimate_time(gpu, job, plan); time < best_time) {
      best = plan;
      best_time = time;
    }
  };
  for_each_candidate(gpu, job, std::cref(consider));  // By reference, so that nothing is allocated.
  return best;
}

Plan remembered_choice(const Capabilities& gpu, const Job& job) {
  struct Entry {
    const Capabilities* gpu = nullptr;
    Job job;
    Plan plan;
  };
  struct Bucket {
    std::array<Entry, 4> entries;
    std::size_t oldest = 0;
  };
  thread_local std::array<Bucket, 31> buckets;
  Bucket& bucket =
      buckets[static_cast<std::size_t>(job.tokens + (3 * job.b.rows) + (5 * job.b.cols)) %
              buckets.size()];
  for (const Entry& entry : bucket.entries) {
    if (entry.gpu == &gpu && entry.job == job) return entry.plan;
  }
  Entry& entry = bucket.entries[bucket.oldest++ % bucket.entries.size()];
  entry = {&gpu, job, choose(gpu, job)};
  return entry.plan;
}

}  // namespace nybble::cuda
