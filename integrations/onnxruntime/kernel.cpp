#include "kernel.hpp"

#include <functional>
#include <numeric>
#include <utility>

#include "nybble/error.hpp"

namespace nybble::onnxruntime {
namespace {

/// The session's intra-op threads. They spin between nodes, so a second pool would fight them.
class SessionPool final : public ThreadPool {
 public:
  SessionPool(Runtime ort, const OrtKernelContext* call, int threads)
      : ort_(ort), call_(call), threads_(threads) {}

  [[nodiscard]] int concurrency() const override { return threads_; }

  void run(int count, Task task, void* argument) override {
    auto body = [=](std::size_t index) { task(argument, static_cast<int>(index)); };
    const auto call_body = [](void* erased, std::size_t index) {
      (*static_cast<decltype(body)*>(erased))(index);
    };
    ort_.check(ort_->KernelContext_ParallelFor(call_, call_body, count, /*num_batch=*/0, &body));
  }

 private:
  Runtime ort_;
  const OrtKernelContext* call_;
  int threads_;
};

}  // namespace

Kernel::Kernel(Runtime ort, const Layer& layer, PackedMatrix weights, int threads)
    : OrtNodeComputeInfo{},
      ort_(ort),
      weights_(std::move(weights)),
      bias_(layer.bias),
      dtype_(layer.dtype),
      precision_(layer.precision),
      threads_(threads) {
  ort_version_supported = kApiVersion;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* call) {
    const auto& kernel = static_cast<const Kernel&>(*self);
    return kernel.ort_.status_of([&] { kernel.compute(call); });
  };
}

void Kernel::compute(OrtKernelContext* call) const {
  // With the constants dropped, A is the only input.
  const Tensor a = ort_.tensor(ort_.get<const OrtValue*>(&OrtApi::KernelContext_GetInput, call, 0));
  if (a.shape.empty()) throw Error(ErrorKind::invalid_argument, "A is a scalar; expected [...,K]");
  const std::int64_t m =
      std::reduce(a.shape.begin(), a.shape.end() - 1, std::int64_t{1}, std::multiplies());
  const std::int64_t n = weights_.rows();

  std::vector<std::int64_t> shape(a.shape.begin(), a.shape.end());
  shape.back() = n;
  auto* output =
      ort_.get<OrtValue*>(&OrtApi::KernelContext_GetOutput, call, 0, shape.data(), shape.size());

  SessionPool pool(ort_, call, threads_);
  matmul({.a = {a.data, dtype_, m, a.shape.back()},
          .b = &weights_,
          .d = {ort_.get<void*>(&OrtApi::GetTensorMutableData, output), dtype_, m, n},
          .epilogue = {.bias = {bias_.data(), DType::f32, std::ssize(bias_)}}},
         {.precision = precision_, .context = {.pool = &pool}});
}

}  // namespace nybble::onnxruntime
