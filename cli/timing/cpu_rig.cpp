#include <optional>

#include "timing/cpu_ceilings.hpp"
#include "timing/rig.hpp"
#include "timing/stopwatch.hpp"

namespace nybble::cli {
namespace {

class CpuRig final : public Rig {
 public:
  Trial time(const Call& call, int copies) override {
    return [call, copies, next = 0]() mutable {
      const auto run = [&] {
        call(next);
        next = (next + 1) % copies;
      };
      // The ceilings, measured in between, leave even code and activations cold. A call that is
      // short enough to feel that is not counted.
      const Stopwatch first;
      run();
      if (first.microseconds() > kSampleMicroseconds) return first.microseconds();
      const Stopwatch rest;
      int calls = 0;
      for (; calls == 0 || rest.microseconds() < kSampleMicroseconds; ++calls) run();
      return rest.microseconds() / calls;
    };
  }

  Trial bandwidth() override {
    if (!probe_) probe_.emplace();
    return [this] { return probe_->measure(); };
  }

  Trial peak(DType activations, Precision precision) override {
    Arithmetic narrowest = activations == DType::bf16 ? Arithmetic::bf16 : Arithmetic::f32;
    if (precision == Precision::fast) narrowest = Arithmetic::int8;
    return [path = device_info({}).path, narrowest] { return measure_peak(path, narrowest); };
  }

 private:
  static constexpr double kSampleMicroseconds = 10'000;

  std::optional<BandwidthProbe> probe_;
};

}  // namespace

std::unique_ptr<Rig> make_cpu_rig() { return std::make_unique<CpuRig>(); }

}  // namespace nybble::cli
