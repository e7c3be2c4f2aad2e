// Times calls by the host's clock, in batches that are long enough to hide the wait at their end.

#include <algorithm>

#include "timing/rig.hpp"
#include "timing/stopwatch.hpp"

namespace nybble::cli {
namespace {

constexpr double kSampleMicroseconds = 20'000;
constexpr int kMostCalls = 1024;
constexpr std::size_t kCopyBytes = std::size_t{256} << 20;

class XeRig final : public Rig {
 public:
  explicit XeRig(Device device) : device_(device) {}

  Trial time(const Call& call, int copies) override {
    auto batch = [device = device_, call, copies, next = 0](int calls) mutable {
      synchronize(device);
      const Stopwatch watch;
      for (int i = 0; i < calls; ++i, next = (next + 1) % copies) call(next);
      synchronize(device);
      return watch.microseconds() / calls;
    };
    const auto calls =
        static_cast<int>(std::clamp<double>(kSampleMicroseconds / batch(1), 1, kMostCalls));
    return [batch, calls]() mutable { return batch(calls); };
  }

  /// What the driver's copy reads and writes.
  Trial bandwidth() override {
    if (probe_.size() == 0) probe_ = Buffer(device_, 2 * kCopyBytes);
    auto* const start = static_cast<std::byte*>(probe_.data());
    const Trial copying =
        time([=, this](int) { copy(device_, start + kCopyBytes, start, kCopyBytes); }, 1);
    return [copying] { return 2 * kCopyBytes / copying(); };
  }

  Trial peak(DType /*activations*/, Precision /*precision*/) override { return {}; }

 private:
  Device device_;
  Buffer probe_;
};

}  // namespace

std::unique_ptr<Rig> make_xe_rig(Device device) { return std::make_unique<XeRig>(device); }

}  // namespace nybble::cli
