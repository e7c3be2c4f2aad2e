// Times every candidate plan, as CSV: the data that the cost model is fitted to and judged by.
//
//     plan_sweep FORMAT TYPE PRECISION M[,M...] NxK[,NxK...] SLACK
//
// Plans whose estimate is more than SLACK times the best one's are left out.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <random>
#include <sstream>
#include <vector>

#include "backend/cuda/cost_model.hpp"
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/runtime.hpp"
#include "nybble/nybble.hpp"

namespace nybble::cuda {
namespace {

constexpr Device kDevice{DeviceKind::cuda, 0};

std::vector<std::int64_t> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ',' || c == 'x'; }, ' ');
  std::istringstream words(text);
  return {std::istream_iterator<std::int64_t>(words), {}};
}

/// A buffer of `count` repeats of `piece`, which may be on the host.
Buffer repeated(const void* piece, std::size_t size, std::size_t count) {
  const Buffer buffer(kDevice, size * count);
  auto* bytes = static_cast<std::byte*>(buffer.data());
  copy(kDevice, bytes, piece, size);
  for (std::size_t done = 1; done < count; done *= 2) {
    copy(kDevice, bytes + (done * size), bytes, std::min(done, count - done) * size);
  }
  return buffer;
}

Buffer gaussian(DType type, std::int64_t count) {
  constexpr std::int64_t kPeriod = 100003;
  std::mt19937 engine(std::random_device{}());
  std::vector<float> values(kPeriod);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(engine); });
  std::vector<std::uint16_t> rounded(kPeriod);
  convert({values.data(), DType::f32, 1, kPeriod}, {rounded.data(), type, 1, kPeriod});
  return repeated(rounded.data(), 2 * kPeriod, ceil_div(count, kPeriod));
}

/// One weight, in more copies than L2 holds.
class Sweep {
 public:
  Sweep(const MatrixSpec& spec, DType type, Precision precision, std::int64_t most_tokens)
      : type_(type),
        a_(gaussian(type, most_tokens * spec.cols)),
        d_(kDevice, 2 * most_tokens * spec.rows),
        workspace_(kDevice, std::size_t{512} << 20) {
    const PackedMatrix first = pack(random_matrix(spec, 1), kDevice);
    const std::size_t count = ceil_div(std::size_t{256} << 20, first.size());
    memory_ = repeated(first.data(), first.size(), count);
    for (std::size_t i = 0; i < count; ++i) {
      weights_.emplace_back(
          spec, kDevice,
          std::span(static_cast<std::byte*>(memory_.data()) + (i * first.size()), first.size()));
    }
    synchronize(kDevice);
    check(cudaStreamCreate(&stream_), "creating a stream");
    options_ = {.precision = precision,
                .context = {stream_},
                .workspace = {static_cast<std::byte*>(workspace_.data()), workspace_.size()}};
  }

  void run(std::int64_t tokens, double slack) const {
    const Job job = gpu_.job_of(problem(tokens, 0), options_);
    const Plan chosen = choose(gpu_.capabilities(), job);
    for_each_candidate(gpu_.capabilities(), job, [&](const Plan& plan) {
      const double estimate = estimate_time(gpu_.capabilities(), job, plan);
      if (estimate > slack * estimate_time(gpu_.capabilities(), job, chosen)) return;
      const double us = time(plan, tokens, estimate);
      std::cout << job.b.format.name() << ',' << name_of(type_) << ',' << job.b.rows << ','
                << job.b.cols << ',' << tokens << ',' << plan.name() << ','
                << plan.tiling.row_tiles.pieces() << ',' << us << ',' << estimate << '\n';
    });
  }

 private:
  [[nodiscard]] Problem problem(std::int64_t tokens, std::size_t call) const {
    const PackedMatrix& b = weights_[call % weights_.size()];
    return {{a_.data(), type_, tokens, b.cols()}, &b, {d_.data(), type_, tokens, b.rows()}};
  }

  /// Microseconds a call, in the quickest replay of a graph that is kept short: there are many.
  [[nodiscard]] double time(const Plan& plan, std::int64_t tokens, double estimate) const {
    const int calls = std::clamp(static_cast<int>(400 / estimate), 3, 32);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    for (int call = 0; call < calls; ++call) gpu_.run(plan, problem(tokens, call), options_);
    check(cudaStreamEndCapture(stream_, &graph), "capturing");
    check(cudaGraphInstantiate(&replay, graph), "instantiating");
    std::array<cudaEvent_t, 3> marks{};
    for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark), "creating an event");
    for (cudaEvent_t mark : marks) {
      check(cudaGraphLaunch(replay, stream_), "replaying");
      check(cudaEventRecord(mark, stream_), "recording");
    }
    check(cudaStreamSynchronize(stream_), plan.name().c_str());
    std::array<float, 2> milliseconds{};
    for (std::size_t i = 0; i < milliseconds.size(); ++i) {
      check(cudaEventElapsedTime(&milliseconds[i], marks[i], marks[i + 1]), "timing");
    }
    std::ranges::for_each(marks, cudaEventDestroy);
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    return 1e3 * std::ranges::min(milliseconds) / calls;
  }

  Gpu gpu_{0};
  DType type_;
  Buffer a_;
  Buffer d_;
  Buffer workspace_;
  Buffer memory_;
  std::vector<PackedMatrix> weights_;
  cudaStream_t stream_ = nullptr;
  Options options_;
};

void sweep_all(const std::vector<std::string>& words) {
  require(words.size() == 6, "usage: plan_sweep FORMAT TYPE PRECISION M[,M...] NxK[,NxK...] SLACK");
  const Precision precision = words[2] == "fast" ? Precision::fast : Precision::exact;
  const auto batches = numbers_in(words[3]);
  const auto sizes = numbers_in(words[4]);
  std::cout << "format,type,n,k,m,plan,row_tiles,us,estimate\n";
  for (std::size_t i = 0; i + 1 < sizes.size(); i += 2) {
    const Sweep sweep({Format::parse(words[0]), sizes[i], sizes[i + 1]}, parse_dtype(words[1]),
                      precision, std::ranges::max(batches));
    for (const std::int64_t tokens : batches) sweep.run(tokens, std::stod(words[5]));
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
