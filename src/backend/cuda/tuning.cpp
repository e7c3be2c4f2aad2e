// Many plans are timed briefly, and the best few again, in turn and for longer: the quickest of a
// hundred short timings is partly luck, and clocks drift.

#include "backend/cuda/tuning.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "backend/cuda/plan_timer.hpp"
#include "backend/cuda/runtime.hpp"

namespace nybble::cuda {
namespace {

constexpr double kSlack = 2;
constexpr std::size_t kMostTimed = 100;
constexpr std::size_t kChallengers = 3;
constexpr int kRounds = 3;
constexpr double kRoundMicroseconds = 2000;
/// A challenger must take less than this share of the time, or its lead may be noise.
constexpr double kClearLead = 0.99;

void keep_quickest(std::vector<EstimatedPlan>& plans, std::size_t count) {
  std::ranges::stable_sort(plans, {}, &EstimatedPlan::microseconds);
  plans.resize(std::min(plans.size(), count));
}

/// Replaces each estimate by the median of some rounds.
void time_in_turn(const PlanTimer& timer, std::int64_t tokens, std::span<EstimatedPlan> plans) {
  std::vector<std::array<double, kRounds>> samples(plans.size());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < plans.size(); ++i)
      samples[i][round] = timer.time(plans[i], tokens, kRoundMicroseconds);
  }
  for (std::size_t i = 0; i < plans.size(); ++i) {
    std::ranges::sort(samples[i]);
    plans[i].microseconds = samples[i][kRounds / 2];
  }
}

struct Contest {
  EstimatedPlan untuned;
  EstimatedPlan winner;
  int entrants;
};

Contest hold_contest(const Capabilities& gpu, const PlanTimer& timer, const Job& job) {
  std::vector<EstimatedPlan> plans = promising_plans(gpu, job, kSlack);
  if (plans.empty()) plans = {{plain_plan(job), std::numeric_limits<double>::infinity()}};
  keep_quickest(plans, kMostTimed);
  const auto entrants = static_cast<int>(plans.size());
  for (EstimatedPlan& each : plans) each.microseconds = timer.time(each, job.tokens);

  const EstimatedPlan untuned = plans.front();
  plans.erase(plans.begin());
  keep_quickest(plans, kChallengers);
  plans.insert(plans.begin(), untuned);
  time_in_turn(timer, job.tokens, plans);
  const EstimatedPlan best = std::ranges::min(plans, {}, &EstimatedPlan::microseconds);
  const bool clear = best.microseconds < kClearLead * plans.front().microseconds;
  return {plans.front(), clear ? best : plans.front(), entrants};
}

TimedKernel timed(const EstimatedPlan& each) { return {each.plan.name(), each.microseconds}; }

}  // namespace

std::vector<TuningResult> tune(const Gpu& gpu, const TuningRequest& request) {
  gpu.tuning_cache().add({});  // If it cannot be written, that should show before the work.
  const CurrentDevice current(gpu.index());
  const PlanTimer timer(gpu, request.b, request.a, request.precision,
                        std::ranges::max(request.rows));
  std::vector<TuningResult> results;
  Winners winners;
  for (const std::int64_t m : request.rows) {
    const Job job = timer.job(m);
    const auto [untuned, winner, entrants] = hold_contest(gpu.capabilities(), timer, job);
    results.push_back({m, entrants, timed(untuned), timed(winner)});
    winners.push_back({job, winner.plan.name(), winner.plan.tiling.row_tiles.pieces()});
  }
  gpu.tuning_cache().add(winners);
  return results;
}

}  // namespace nybble::cuda
