// A program of its own, so that the threads also race for the library's first use.

#include <gtest/gtest.h>

#include <array>
#include <future>
#include <vector>

#include "nybble/nybble.hpp"
#include "support/operand.hpp"
#include "support/pools.hpp"

namespace nybble::test {
namespace {

// Large enough that every step is shared among threads.
constexpr std::int64_t kSize = 512;
constexpr std::int64_t kTokens = 160;
constexpr std::int64_t kFewTokens = 3;
constexpr std::int64_t kTopK = 2;

/// Takes floats through each step that has tasks, and returns what came out of each.
std::vector<std::vector<float>> every_step(const std::vector<float>& w, const Context& context) {
  std::vector<std::vector<float>> results;
  const auto input = [&](std::int64_t rows) {
    return MatrixView{w.data(), DType::f32, rows, kSize};
  };
  const auto output = [&](std::int64_t rows) {
    return MutableMatrixView{results.emplace_back(rows * kSize).data(), DType::f32, rows, kSize};
  };

  const QuantizedMatrix q = quantize(input(kSize), Format::parse("nvfp4"), {.context = context});
  const PackedMatrix b = pack(q, {}, context);
  unpack(b, context).dequantize(results.emplace_back(kSize * kSize), context);

  const std::array group = {Problem{input(kFewTokens), &b, output(kFewTokens)},
                            Problem{input(kTokens / 8), &b, output(kTokens / 8)}};
  matmul(group, {.precision = Precision::fast, .context = context});

  const PackedExperts gate_up = pack(std::vector(3, interleave(q, q, context)), {}, context);
  const PackedExperts down = pack(std::vector(3, q), {}, context);
  std::vector<std::int32_t> ids(kTokens * kTopK, -1);
  for (std::size_t slot = 0; slot < ids.size(); slot += 13) ids[slot] = slot % 3;
  run({.x = input(kTokens),
       .routing = {kTokens, kTopK, ids.data()},
       .weights = {w.data(), DType::f32, kTokens, kTopK},
       .gate_up = &gate_up,
       .down = &down,
       .y = output(kTokens)},
      {.context = context});
  return results;
}

TEST(Threads, SeveralCallersMayTakeEveryStepAtOnce) {
  const std::vector<float> w = gaussian(kSize * kSize, 1);
  SpawningPool spawning;
  const auto start = [&](ThreadPool* pool) {
    return std::async(std::launch::async, [&w, pool] {
      set_num_threads(3);
      return every_step(w, {.pool = pool});
    });
  };
  std::array callers = {start(nullptr), start(nullptr), start(&spawning)};
  for (const auto& caller : callers) caller.wait();

  BackwardPool alone(1);
  const auto expected = every_step(w, {.pool = &alone});
  for (auto& caller : callers) EXPECT_TRUE(caller.get() == expected);
}

}  // namespace
}  // namespace nybble::test
