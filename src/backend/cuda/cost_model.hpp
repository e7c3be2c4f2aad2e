#pragma once

#include "backend/cuda/plan.hpp"

namespace nybble::cuda {

/// The constants of the cost model. tests/cuda/fit_costs.cpp fits them to measured times.
struct Costs {
  // Clocks that a stage keeps a part of a multiprocessor busy.
  double decode;  ///< A scheduler, for each instruction that decodes.
  double tile;    ///< A scheduler, for each warp's bookkeeping.
  double mma;     ///< A scheduler, for each strip and token.
  double wgmma;   ///< A scheduler, for each strip.
  double tensor;  ///< The tensor cores, for each strip and token.
  double supply;  ///< The path from L2, for each byte.
  // Clocks that a stage takes, however idle the multiprocessor is.
  double lone_warp;  ///< For each clock of a warp's own.
  double lone_tile;
  double load_latency;  ///< Shared by the stages of a ring.
  // Microseconds that the whole chip needs.
  double memory;          ///< For each megabyte of weights.
  double lone_stream;     ///< For each megabyte that one multiprocessor reads from memory.
  double multiply_power;  ///< For each billion products: the clock falls as power rises.
  double decode_power;    ///< For each billion weights decoded.
  // Microseconds before and after the loop.
  double launch;
  double late_start;   ///< If there is no room for a block while the previous kernel runs.
  double first_stage;  ///< For each megabyte of a stage.
  double ring;         ///< For each megabyte of rings: later blocks queue behind their loads.
  double last_stage;   ///< For each microsecond of a stage.
  double exchange;
  double split;          ///< For each doubling.
  double shared_sums;    ///< If they take the ring's place.
  double exchange_size;  ///< For each megabyte of sums in a block.
  double split_size;     ///< For each megabyte that leaves it.
  double output_size;    ///< For each megabyte that it writes directly.
  double crowding;       ///< For each further block that a multiprocessor gets.
  double quantizing;     ///< For each million activations rounded to fp8.
  double fp8;            ///< What a product costs in fp8, as a share of one in 16 bits.
  double lone_team;      ///< Clocks that a warpgroup waits for its own products, for each token.
  double multicast;      ///< What supplying a shared byte costs, as a share of another.
  double sharing;        ///< Microseconds that blocks lose by waiting for each other.
  double supply_power;   ///< Microseconds for each gigabyte that leaves L2.
  double lowered;        ///< What a token costs that a tile is lowered by, as a share of another.
  double unbuffered;     ///< How much more a warp's clocks count if it cannot decode ahead.
  double f32_part;       ///< A scheduler's clocks for each strip and part of an f32.
};

const Costs& fitted_costs(Loop loop);

/// What a tensor-core plan is expected to take, in microseconds on an H100. It ranks plans for
/// other GPUs too, from their number of multiprocessors and their shared memory.
double estimate_time(const Capabilities& gpu, const Job& job, const Plan& plan, const Costs& costs);

inline double estimate_time(const Capabilities& gpu, const Job& job, const Plan& plan) {
  return estimate_time(gpu, job, plan, fitted_costs(plan.loop));
}

}  // namespace nybble::cuda
