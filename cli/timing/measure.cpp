#include "timing/measure.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "timing/device_matrix.hpp"
#include "timing/stopwatch.hpp"

namespace nybble::cli {
namespace {

/// Samples the trials in turn, so that all of them see the same drift in clocks and bandwidth.
template <std::size_t kCount>
std::array<std::optional<double>, kCount> medians(const std::array<Trial, kCount>& trials,
                                                  const Method& method) {
  constexpr int kLeastSamples = 3;
  std::array<std::vector<double>, kCount> samples;
  const Stopwatch watch;
  for (int round = 0; round < method.samples; ++round) {
    if (round >= kLeastSamples && watch.microseconds() > 1e3 * method.milliseconds) break;
    for (std::size_t i = 0; i < kCount; ++i) {
      if (trials[i]) samples[i].push_back(trials[i]());
    }
  }
  std::array<std::optional<double>, kCount> result;
  std::ranges::transform(samples, result.begin(), [](std::vector<double>& values) {
    std::ranges::sort(values);
    return values.empty() ? std::nullopt : std::optional(values[values.size() / 2]);
  });
  return result;
}

std::optional<double> sum(std::optional<double> first, std::optional<double> second) {
  return first && second ? std::optional(*first + *second) : std::nullopt;
}

Value quotient(std::optional<double> dividend, std::optional<double> divisor) {
  return dividend && divisor ? Value(*dividend / *divisor) : Value();
}

/// A GPU's peak is measured in bf16. Tensor cores take 8-bit codes at twice that rate, and 4-bit
/// ones at four times. Of a group's kernels the quickest counts.
double peak_factor(std::string_view kernel) {
  const auto has = [&](std::string_view part) { return kernel.contains(part); };
  if (has("/scaled-mma/e2m1")) return 4;
  return has("/scaled-mma/") || has("/fp8-wgmma/") || has("/tma-fp8/") ? 2 : 1;
}

std::unique_ptr<Rig> make_rig(Device device) {
#ifdef NYBBLE_CLI_HAS_CUDA
  if (device.kind == DeviceKind::cuda) return make_cuda_rig(device);
#endif
  return device.kind == DeviceKind::xe ? make_xe_rig(device) : make_cpu_rig();
}

}  // namespace

Measurement operator+(Measurement first, const Measurement& second) {
  first.error = std::max(first.error, second.error);
  first.repeatable = std::min(first.repeatable, second.repeatable);
  if (!first.timing || !second.timing) return first;
  Timing& total = *first.timing;
  const Timing& other = *second.timing;
  total.time += other.time;
  total.unfused_time = sum(total.unfused_time, other.unfused_time);
  total.peer_time = sum(total.peer_time, other.peer_time);
  total.bytes += other.bytes;
  total.operations += other.operations;
  total.memory_time += other.memory_time;
  total.compute_time = sum(total.compute_time, other.compute_time);
  total.limit += other.limit;
  return first;
}

Record to_record(const Measurement& measurement) {
  const Record checks = {{"kernel", measurement.kernel},
                         {"passed", measurement.passed()},
                         {"rel_error", measurement.error},
                         {"error_bound", measurement.bound},
                         {"repeatable", optional_value(measurement.repeatable)}};
  if (!measurement.timing) return checks + Record{{"us", {}}};
  const Timing& timing = *measurement.timing;
  const double gigabytes = 1e-3 * timing.bytes;  // So that a quotient by microseconds is in GB/s.
  const double gigaops = 1e-3 * timing.operations;
  return checks + Record{{"us", timing.time},
                         {"unfused_us", optional_value(timing.unfused_time)},
                         {"peer_us", optional_value(timing.peer_time)},
                         {"speedup", quotient(timing.peer_time, timing.time)},
                         {"limit_us", timing.limit},
                         {"share_of_limit", timing.limit / timing.time},
                         {"gb_per_s", gigabytes / timing.time},
                         {"ceiling_gb_per_s", gigabytes / timing.memory_time},
                         {"gop_per_s", gigaops / timing.time},
                         {"ceiling_gop_per_s", quotient(gigaops, timing.compute_time)}};
}

Bench::Bench(Device device, const Method& method)
    : info_(device_info(device)),
      method_(method),
      rig_(method.samples != 0 ? make_rig(device) : nullptr) {}

Weights Bench::prepare(std::vector<QuantizedMatrix> group, const Recipe& recipe) const {
  return {std::move(group), device(), method_.rotation_bytes(), recipe};
}

Measurement Bench::measure(const Weights& weights, std::span<const Member> members,
                           const Recipe& recipe) {
  std::vector<Operands> operands;
  std::vector<std::vector<Problem>> calls(weights.copies());
  for (std::size_t i = 0; i < members.size(); ++i) {
    operands.emplace_back(device(), weights.group()[i].spec(), members[i], recipe, i);
    for (int copy = 0; copy < weights.copies(); ++copy) {
      weights.bind(calls[copy].emplace_back(operands[i].problem()), copy, i);
    }
  }
  Options options{recipe.precision, recipe.batch_invariant, rig_ ? rig_->context() : Context{}};
  const DeviceGroups groups(recipe.device_group ? calls : std::vector<std::vector<Problem>>());
  const Buffer workspace(device(), recipe.device_group ? workspace_size(groups[0], options)
                                                       : workspace_size(calls[0], options));
  options.workspace = {static_cast<std::byte*>(workspace.data()), workspace.size()};
  const Call call = [&](int copy) {
    recipe.device_group ? matmul(groups[copy], options) : matmul(calls[copy], options);
  };

  call(0);
  Measurement result;
  result.kernel =
      recipe.device_group ? kernel_name(groups[0], options) : kernel_name(calls[0], options);
  result.bound = error_bound(calls[0][0], recipe.precision);
  std::vector<DeviceMatrix> checked;
  const auto products = method_.checked_products / std::ssize(members);
  for (std::size_t i = 0; i < members.size(); ++i) {
    const Operands host = operands[i].sample();
    const double error = compare_with_reference(host.problem(), weights.group()[i], products);
    result.error = std::max(result.error, error);
    checked.push_back(host.d());
  }
  if (!rig_ || members[0].m == 0) return result;

  for (const Operands& member : operands) member.d().poison();
  result.timing = time(call, weights, members, recipe, result.kernel);
  result.repeatable =
      std::ranges::equal(operands, checked, [](const Operands& member, const DeviceMatrix& d) {
        return member.d().sample().has_same_bits(d);
      });
  return result;
}

Record Bench::describe(const Recipe& recipe) const {
  const std::string peer = rig_ && method_.peer ? rig_->peer_name() : "";
  return {{"device", device().name()},
          {"device_model", info_.model},
          {"path", info_.path},
          {"threads", device() == Device{} ? Value(num_threads()) : Value()},
          {"a", recipe.a_type(device()).name()},
          {"d", recipe.d_type(device()).name()},
          {"peer", peer.empty() ? Value() : Value(peer)}};
}

Timing Bench::time(const Call& call, const Weights& weights, std::span<const Member> members,
                   const Recipe& recipe, const std::string& kernel) {
  const OperandType a = recipe.a_type(device());
  // Integers hold the values of E2M1 exactly.
  const Precision narrowest =
      a.format && a.format->code == Code::e2m1 ? Precision::fast : recipe.precision;
  const QuantizedMatrix& first = weights.group().front();
  const bool has_peer = method_.peer && weights.group().size() == 1;
  const auto [time, unfused_time, peer_time, bandwidth, peak] =
      medians(std::array{rig_->time(call, weights.copies()),
                         method_.unfused ? rig_->time_unfused(call, weights.copies()) : Trial(),
                         has_peer ? rig_->time_peer({members[0].m, first.rows(), first.cols()},
                                                    method_.rotation_bytes())
                                  : Trial(),
                         rig_->bandwidth(), rig_->peak(a.dtype, narrowest)},
              method_);

  Timing timing;
  timing.time = *time;
  timing.unfused_time = unfused_time;
  timing.peer_time = peer_time;
  for (std::size_t i = 0; i < members.size(); ++i) {
    const QuantizedMatrix& matrix = weights.group()[i];
    timing.bytes += static_cast<double>(matrix.size());
    timing.operations += 2.0 * static_cast<double>(members[i].m) * matrix.rows() * matrix.cols();
  }
  timing.memory_time = timing.bytes / *bandwidth;
  if (peak) timing.compute_time = timing.operations / (*peak * peak_factor(kernel));
  timing.limit = std::max(timing.memory_time, timing.compute_time.value_or(0));
  return timing;
}

}  // namespace nybble::cli
