#include "backend/cuda/plan_timer.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "backend/cuda/cost_model.hpp"
#include "backend/cuda/runtime.hpp"

namespace nybble::cuda {
namespace {

constexpr int kFewestCalls = 3;
constexpr int kMostCalls = 32;
constexpr std::size_t kRotationBytes = 256 << 20;

/// Owns the handle that `create` writes.
template <class Object, class Create>
std::shared_ptr<Object> owned(const Create& create, cudaError_t (*destroy)(Object*)) {
  Object* handle = nullptr;
  check(create(&handle), "timing a kernel");
  return {handle, destroy};
}

/// A buffer of `count` repeats of `piece`, which may be on the host.
Buffer repeated(Device device, const void* piece, std::size_t size, std::size_t count) {
  const Buffer buffer(device, size * count);
  auto* bytes = static_cast<std::byte*>(buffer.data());
  copy(device, bytes, piece, size);
  for (std::size_t done = 1; done < count; done *= 2)
    copy(device, bytes + (done * size), bytes, std::min(done, count - done) * size);
  return buffer;
}

Buffer gaussian(Device device, DType type, std::int64_t count) {
  constexpr std::int64_t kPeriod = 100003;
  std::mt19937 engine(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(kPeriod);
  std::ranges::generate(values, [&] { return normal(engine); });
  std::vector<std::byte> rounded(kPeriod * size_of(type));
  convert({values.data(), DType::f32, 1, kPeriod}, {rounded.data(), type, 1, kPeriod});
  return repeated(device, rounded.data(), rounded.size(), ceil_div(count, kPeriod));
}

}  // namespace

std::vector<EstimatedPlan> promising_plans(const Capabilities& gpu, const Job& job, double slack) {
  std::vector<EstimatedPlan> plans;
  for_each_candidate(
      gpu, job, [&](const Plan& plan) { plans.push_back({plan, estimate_time(gpu, job, plan)}); });
  if (plans.empty()) return plans;
  const double least = std::ranges::min(plans, {}, &EstimatedPlan::microseconds).microseconds;
  std::erase_if(plans,
                [&](const EstimatedPlan& each) { return each.microseconds > slack * least; });
  return plans;
}

PlanTimer::PlanTimer(const Gpu& gpu, const MatrixSpec& b, DType type, Precision precision,
                     std::int64_t most_tokens)
    : gpu_(gpu),
      device_{DeviceKind::cuda, gpu.index()},
      type_(type),
      a_(gaussian(device_, type, most_tokens * b.cols)),
      d_(device_, size_of(type) * most_tokens * b.rows),
      stream_(owned(
          [](cudaStream_t* made) { return cudaStreamCreateWithFlags(made, cudaStreamNonBlocking); },
          cudaStreamDestroy)),
      options_{.precision = precision, .context = {stream_.get()}} {
  const PackedMatrix first = pack(random_matrix(b, 1), device_);
  const auto count = std::min<std::size_t>(ceil_div(kRotationBytes, first.size()), kMostCalls);
  copies_ = repeated(device_, first.data(), first.size(), count);
  const std::span bytes(static_cast<const std::byte*>(copies_.data()), copies_.size());
  for (std::size_t i = 0; i < count; ++i)
    weights_.emplace_back(b, device_, bytes.subspan(i * first.size()));
  workspace_ = Buffer(device_, gpu.workspace_size(problem(most_tokens, 0), options_));
  options_.workspace = {static_cast<std::byte*>(workspace_.data()), workspace_.size()};
  synchronize(device_);
}

Job PlanTimer::job(std::int64_t tokens) const { return gpu_.job_of(problem(tokens, 0), options_); }

Problem PlanTimer::problem(std::int64_t tokens, std::size_t call) const {
  const PackedMatrix& b = weights_[call % weights_.size()];
  return {{a_.data(), type_, tokens, b.cols()}, &b, {d_.data(), type_, tokens, b.rows()}};
}

double PlanTimer::time(const EstimatedPlan& candidate, std::int64_t tokens, double duration) const {
  const int calls = static_cast<int>(
      std::clamp<double>(duration / candidate.microseconds, kFewestCalls, kMostCalls));
  cudaStream_t stream = stream_.get();
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing");
  const auto end_capture = [&] {
    return owned([&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); },
                 cudaGraphDestroy);
  };
  try {
    for (int call = 0; call < calls; ++call)
      gpu_.run(candidate.plan, problem(tokens, call), options_);
  } catch (const Error&) {
    end_capture();  // Or this thread could allocate no more.
    throw;
  }
  const auto graph = end_capture();
  const auto replay =
      owned([&](cudaGraphExec_t* made) { return cudaGraphInstantiate(made, graph.get(), 0); },
            cudaGraphExecDestroy);

  std::array<std::shared_ptr<CUevent_st>, 3> marks;
  for (auto& mark : marks)
    mark = owned([](cudaEvent_t* made) { return cudaEventCreate(made); }, cudaEventDestroy);
  for (const auto& mark : marks) {
    check(cudaGraphLaunch(replay.get(), stream), "replaying");
    check(cudaEventRecord(mark.get(), stream), "recording");
  }
  check(cudaStreamSynchronize(stream), concat("timing ", candidate.plan.name()).c_str());
  std::array<float, 2> milliseconds{};
  for (std::size_t i = 0; i < milliseconds.size(); ++i)
    check(cudaEventElapsedTime(&milliseconds[i], marks[i].get(), marks[i + 1].get()), "timing");
  return 1e3 * std::ranges::min(milliseconds) / calls;
}

}  // namespace nybble::cuda
