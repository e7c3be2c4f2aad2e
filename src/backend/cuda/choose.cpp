#include <algorithm>
#include <array>
#include <limits>
#include <ostream>
#include <string_view>
#include <tuple>

#include "backend/cuda/cost_model.hpp"
#include "backend/cuda/plan.hpp"
#include "backend/cuda/winners.hpp"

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

/// A plan's name, without allocating.
class PlanName : std::streambuf {
 public:
  explicit PlanName(const Plan& plan) {
    setp(text_.data(), text_.data() + text_.size());
    std::ostream out(this);
    out << plan;
  }
  [[nodiscard]] std::string_view view() const { return {pbase(), pptr()}; }

 private:
  std::array<char, 96> text_{};
};

/// Among those for the job's M or more, the one for the least.
const Winner* nearest_winner(const Job& job, const Winners& winners) {
  const Winner* nearest = nullptr;
  for (const Winner& winner : winners) {
    if (winner.job.tokens >= job.tokens && differ_only_in_tokens(winner.job, job) &&
        (nearest == nullptr || winner.job.tokens < nearest->job.tokens))
      nearest = &winner;
  }
  return nearest;
}

Plan quickest_plan(const Capabilities& gpu, const Job& job) {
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

}  // namespace

bool differ_only_in_tokens(const Job& a, const Job& b) {
  const auto traits = [](const Job& job) {
    const Format& format = job.b.format;
    return std::tuple(job.b.rows, job.b.stored_cols(), format.code, format.bits, format.group,
                      format.scale == Scale::f16 ? Scale::bf16 : format.scale, format.offset,
                      job.type, job.precision, job.batch_invariant, job.members, job.normalizes);
  };
  return traits(a) == traits(b);
}

Plan choose(const Capabilities& gpu, const Job& job) {
  const Plan best = quickest_plan(gpu, job);
  if (best.loop != Loop::plain || !job.normalizes) return best;
  // A narrow B may leave no plan with a warp for each token. Then the norm is a kernel of its own.
  Job unfused = job;
  unfused.normalizes = false;
  return quickest_plan(gpu, unfused);
}

Plan choose(const Capabilities& gpu, const Job& job, const Winners& winners) {
  Plan best = choose(gpu, job);
  const Winner* winner = nearest_winner(job, winners);
  const auto covers_winners_rows = [&](const Plan& plan) {
    return std::int64_t{plan.tiling.token_tiles} * plan.tiling.tokens >= winner->job.tokens;
  };
  if (winner == nullptr || !covers_winners_rows(best)) return best;
  const auto consider = [&](const Plan& plan) {
    if (plan.tiling.row_tiles.pieces() == winner->row_tiles && covers_winners_rows(plan) &&
        PlanName(plan).view() == winner->plan)
      best = plan;
  };
  for_each_candidate(gpu, job, std::cref(consider));
  return best;
}

Plan remembered_choice(const Capabilities& gpu, const Job& job, const Winners* winners) {
  struct Entry {
    const Capabilities* gpu = nullptr;
    const Winners* winners = nullptr;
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
    if (entry.gpu == &gpu && entry.winners == winners && entry.job == job) return entry.plan;
  }
  Entry& entry = bucket.entries[bucket.oldest++ % bucket.entries.size()];
  entry = {&gpu, winners, job, winners != nullptr ? choose(gpu, job, *winners) : choose(gpu, job)};
  return entry.plan;
}

}  // namespace nybble::cuda
