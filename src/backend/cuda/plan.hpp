#pragma once

// Choosing a kernel. All of it is a pure function of plain data, and runs without a GPU.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

#include "backend/cuda/arguments.hpp"
#include "backend/cuda/schemes.hpp"

namespace nybble::cuda {

inline constexpr int kMaxSplits = 8;
inline constexpr int kMaxSharers = 2;
inline constexpr int kMaxKTeams = 12;

struct Capabilities {
  int architecture = 0;  ///< 90 for sm_90: the newest whose instructions may be used.
  int multiprocessors = 0;
  int shared_bytes = 0;       ///< The most that one block can have.
  std::uint32_t schemes = 0;  ///< Bit i is set if `loop`'s kernels for scheme i are built.
  Loop loop = Loop::mma;      ///< For a single product.
  /// How many clusters of i blocks run at once, with a multiprocessor for each block.
  std::array<int, kMaxSplits + 1> clusters{};
  bool has_bulk_loop = false;
  bool has_scaled_loop = false;
  bool has_fp8_loop = false;

  [[nodiscard]] bool has_dependent_launch() const { return architecture >= 90; }
};

/// What the choice may know of a problem.
struct Job {
  MatrixSpec b;
  DType type = DType::bf16;  ///< A's.
  int tokens = 0;
  bool batch_invariant = false;
  Precision precision = Precision::exact;
  int members = 0;          ///< If not 0, this is a typical one of so many that share a launch.
  bool normalizes = false;  ///< The main loop is to apply an RMSNorm.

  bool operator==(const Job&) const = default;
};

/// The job of a group's typical member, whose `b` has the longest K. No member has more than
/// `most_tokens`. The plan is right for members of any size.
Job group_job(const MatrixSpec& b, DType type, std::int64_t tokens, std::int64_t most_tokens,
              std::int64_t members, bool batch_invariant);

struct Plan {
  Loop loop = Loop::plain;
  int scheme = 0;
  Tiling tiling;
  int blocks = 0;  ///< For each split.
  int threads = 0;
  int shared_bytes = 0;
  bool grouped = false;

  [[nodiscard]] KernelShape kernel() const { return {loop, tiling.tokens, grouped, tiling.f32}; }
  [[nodiscard]] ItemShape item() const;
  /// "mma/int4_g128/m8n32k8s1x3": a tile's tokens and rows, then k teams, splits and stages.
  [[nodiscard]] std::string name() const;
};

/// Writes its name.
std::ostream& operator<<(std::ostream& out, const Plan& plan);

/// How many of a tensor-core plan's blocks a multiprocessor holds at once.
int resident_blocks(const Capabilities& gpu, const Plan& plan);

bool runs_on_tensor_cores(const Capabilities& gpu, const Job& job);

/// True if the job's plans that apply an RMSNorm, where it has any, beat a kernel of its own.
bool may_normalize(const Capabilities& gpu, const Job& job);

bool may_use_fp8(const Capabilities& gpu, const Job& job);

/// The workspace that the mma loop takes to split K.
std::size_t partial_bytes(const MatrixSpec& b, std::int64_t tokens, int splits);

/// The most workspace that the mma loop's splits take; it does not fall as `tokens` grows.
std::size_t partials_limit(const Capabilities& gpu, const MatrixSpec& b, std::int64_t tokens);

/// Every tensor-core plan that fits the device and the job. There may be none.
void for_each_candidate(const Capabilities& gpu, const Job& job,
                        const std::function<void(const Plan&)>& visit);

Plan plain_plan(const Job& job);

Plan choose(const Capabilities& gpu, const Job& job);

struct Winner;
using Winners = std::vector<Winner>;

/// Ranking all candidates takes longer than a launch, and a model repeats a few jobs. Winners are
/// known by their address.
Plan remembered_choice(const Capabilities& gpu, const Job& job, const Winners* winners = nullptr);

}  // namespace nybble::cuda
