// Fits the cost model to what plan_sweep measured on an H100, and says how well it chooses.
//
//     fit_costs ARCHITECTURE STEPS < sweep.csv
//
// With 0 steps it only judges the constants that are compiled in. It needs no GPU.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <sstream>
#include <vector>

#include "backend/cuda/cost_model.hpp"
#include "cuda/known_gpus.hpp"
#include "support/fail.hpp"

namespace nybble::cuda {
namespace {

struct Measured {
  Job job;
  std::vector<std::pair<Plan, double>> times;
};

std::vector<Measured> read_sweep(const Capabilities& gpu) {
  std::map<std::string, std::map<std::string, double>> rows;
  for (std::string line; std::getline(std::cin, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream words(line);
    std::array<std::string, 7> key;
    double us = 0;
    for (std::string& word : key) words >> word;
    if (words >> us)
      rows[concat(key[0], ' ', key[1], ' ', key[2], ' ', key[3], ' ', key[4])]
          [concat(key[5], key[6])] = us;
  }
  std::vector<Measured> sweep;
  for (const auto& [key, times] : rows) {
    Measured& point = sweep.emplace_back();
    std::string format;
    std::string type;
    std::istringstream(key) >> format >> type >> point.job.b.rows >> point.job.b.cols >>
        point.job.tokens;
    point.job.b.format = Format::parse(format);
    point.job.type = parse_dtype(type);
    point.job.precision = Precision::fast;  // Its candidates include those of `exact`.
    for_each_candidate(gpu, point.job, [&](const Plan& plan) {
      const auto found = times.find(concat(plan.name(), plan.tiling.row_tiles.pieces()));
      if (found != times.end()) point.times.emplace_back(plan, found->second);
    });
    if (point.times.empty()) sweep.pop_back();
  }
  return sweep;
}

struct Verdict {
  double misfit = 0;           ///< The mean error of the estimates' logarithms.
  double soft_regret = 0;      ///< With near ties settled by chance, and large ones stressed.
  std::vector<double> regret;  ///< For each job, how much slower its choice is than its best plan.

  [[nodiscard]] double loss() const { return (misfit / 2) + soft_regret; }
};

Verdict judge(const Capabilities& gpu, const std::vector<Measured>& sweep, const Costs& costs) {
  constexpr double kTie = 0.01;
  Verdict verdict;
  const auto jobs = static_cast<double>(sweep.size());
  for (const auto& [job, times] : sweep) {
    std::vector<double> estimates;
    estimates.reserve(times.size());
    for (const auto& [plan, us] : times) estimates.push_back(estimate_time(gpu, job, plan, costs));
    const auto chosen = std::ranges::min_element(estimates);
    const double best = std::ranges::min(times, {}, &std::pair<Plan, double>::second).second;
    double weights = 0;
    double regret = 0;
    for (std::size_t i = 0; i < times.size(); ++i) {
      const double weight = std::exp((1 - (estimates[i] / *chosen)) / kTie);
      weights += weight;
      regret += weight * std::log(times[i].second / best);
      verdict.misfit += std::fabs(std::log(estimates[i] / times[i].second)) /
                        static_cast<double>(times.size()) / jobs;
    }
    regret /= weights;
    verdict.soft_regret += (regret + (10 * regret * regret)) / jobs;
    verdict.regret.push_back((times[chosen - estimates.begin()].second / best) - 1);
  }
  return verdict;
}

using Constants = std::array<double, sizeof(Costs) / sizeof(double)>;

/// A random walk that scales a few constants at a time, and keeps what helps. A pull toward the
/// start keeps those that the data says little about meaningful.
Costs fit(const Capabilities& gpu, const std::vector<Measured>& sweep, Costs best, int steps) {
  std::mt19937 engine(1);
  const auto start = std::bit_cast<Constants>(best);
  double least = judge(gpu, sweep, best).loss();
  for (int step = 0; step < steps; ++step) {
    auto constants = std::bit_cast<Constants>(best);
    std::lognormal_distribution<double> factor(0, 0.5 / (1 << (engine() % 4)));
    for (auto count = 1 + (engine() % 3); count > 0; --count)
      constants[engine() % constants.size()] *= factor(engine);
    double loss = judge(gpu, sweep, std::bit_cast<Costs>(constants)).loss();
    for (std::size_t i = 0; i < start.size(); ++i)
      loss += 2e-4 * std::pow(std::log(constants[i] / start[i]), 2);
    if (loss < least) {
      least = loss;
      best = std::bit_cast<Costs>(constants);
    }
  }
  return best;
}

}  // namespace
}  // namespace nybble::cuda

int main(int argc, char** argv) try {
  using nybble::cuda::Constants;
  nybble::require(argc == 3, "usage: fit_costs ARCHITECTURE STEPS < sweep.csv");
  const auto gpu = nybble::cuda::h100_forced_to(std::stoi(argv[1]));
  const auto sweep = nybble::cuda::read_sweep(gpu);
  const auto costs =
      fit(gpu, sweep, fitted_costs(sweep.at(0).times[0].first.loop), std::stoi(argv[2]));
  auto [misfit, soft_regret, regret] = judge(gpu, sweep, costs);
  std::cout.precision(3);
  for (std::size_t i = 0; i < sweep.size(); ++i) {
    const auto& [job, times] = sweep[i];
    const auto estimate = [&](const auto& timed) {
      return estimate_time(gpu, sweep[i].job, timed.first, costs);
    };
    if (regret[i] > 0.05)
      std::cout << job.b.format.name() << ' ' << job.b.rows << 'x' << job.b.cols
                << " M=" << job.tokens << ": +" << 100 * regret[i] << "% with "
                << std::ranges::min(times, {}, estimate).first << ", against "
                << std::ranges::min(times, {}, [](const auto& timed) { return timed.second; }).first
                << '\n';
  }
  std::cout << sweep.size() << " jobs; estimates are off by " << 100 * misfit
            << "%, and choices by "
            << 100 * std::reduce(regret.begin(), regret.end()) / static_cast<double>(regret.size())
            << "% on average and " << 100 * std::ranges::max(regret) << "% at most\n";
  for (const double constant : std::bit_cast<Constants>(costs)) std::cout << constant << ", ";
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
