#include "support/product.hpp"

#include <algorithm>
#include <sstream>
#include <utility>

#include "build_config.hpp"
#include "nybble/error.hpp"
#include "nybble/reference.hpp"

namespace nybble::test {
namespace {

template <class T>
const T* upload(Device device, const std::optional<T>& value,
                std::optional<GuardedMemory>& memory) {
  if (!value) return nullptr;
  memory.emplace(device, sizeof(T)).write(std::as_bytes(std::span(&*value, 1)));
  return reinterpret_cast<const T*>(memory->span().data());
}

std::vector<float> activations(const Case& test) {
  std::vector<float> values = gaussian(test.m * test.k, test.seed);
  for (std::int64_t row = 0; test.outliers && row < test.m; ++row) {
    for (std::int64_t col = 77; col < test.k; col += 512) values[(row * test.k) + col] *= 100;
  }
  return values;
}

std::string forced_path(Device device) {
  constexpr std::array kSettings = {"NYBBLE_CPU_ISA", "NYBBLE_CUDA_ARCH", "NYBBLE_XE_ARCH"};
  const std::string forced = setting(kSettings.at(std::to_underlying(device.kind)));
  if (forced.empty()) return device_info(device).path;
  return device.kind == DeviceKind::cuda ? "sm_" + forced : forced;
}

/// What docs/xe.md says that the tuned kernels take.
bool is_tuned_on_xe(const Case& test, const std::string& path) {
  static const bool built = build_info().tuned_xe_kernels;
  const Format format = Format::parse(test.family.format);
  const bool integers = format.code == Code::integer && (format.bits == 4 || format.bits == 8) &&
                        format.group % 32 == 0 &&
                        (format.offset == Offset::none || format.offset == Offset::zero_point);
  const bool table = format.has_code_table() || format.code == Code::e2m1;
  const bool needs_f32 =
      test.a == DType::f32 || test.scaled_a || (format.has_code_table() && test.k < 32);
  return built && (integers || table) && !format.has_blocks() && !test.scaled_b &&
         (path == "xe_lpg" || !needs_f32);
}

bool is_due(const std::string& kernel, Device device, const Case& test) {
  static const std::string path = forced_path(device);
  if (device.kind == DeviceKind::xe) {
    return kernel.starts_with("xe/" + path + '/') &&
           kernel.ends_with("/plain") != is_tuned_on_xe(test, path);
  }
  static const bool tuned_gpu = build_info().tuned_gpu_kernels && kTunedForEveryFormat;
  const bool cpu = device.kind == DeviceKind::cpu;
  // Only some formats keep the bound of an f32 result in 16 bits; `Choice` tests which.
  const bool f32_bound =
      test.scaled_a ? test.precision == Precision::exact && (test.d == DType::f32 || test.scaled_d)
                    : test.a == DType::f32;
  const bool has_f32_loop = !Format::parse(test.family.format).has_code_table();
  const bool needs_f32_weights = (f32_bound && !has_f32_loop) || (test.n < 256 && test.k < 32);
  const bool tuned = cpu ? path != "generic" : tuned_gpu && path != "sm_75" && !needs_f32_weights;
  const std::string prefix = (cpu ? "cpu/" : "cuda/") + path + '/';
  return kernel.starts_with(prefix) && !(tuned && kernel.starts_with(prefix + "plain"));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Case& test) {
  constexpr std::array kAddends = {"", " in place", " one row"};
  constexpr std::array kActivations = {"",           " relu", " gelu",
                                       " gelu_tanh", " silu", " clamped_swiglu"};
  out << test.family << " M=" << test.m << " N=" << test.n << " K=" << test.k
      << " A=" << name_of(test.a) << " D=" << name_of(test.d)
      << (test.precision == Precision::fast ? " fast" : " exact");
  if (test.batch_invariant) out << " batch_invariant";
  if (test.placement.gap != 0) out << " gap=" << test.placement.gap;
  if (test.placement.shifted) out << " shifted";
  if (test.outliers) out << " outliers";
  if (test.alpha != 1) out << " alpha=" << test.alpha;
  if (test.device_alpha) out << " device_alpha=" << *test.device_alpha;
  if (test.beta != 0) {
    out << " beta=" << test.beta << " C=" << name_of(test.c)
        << kAddends.at(static_cast<std::size_t>(test.addend));
  }
  if (test.bias) out << " bias=" << name_of(*test.bias);
  out << kActivations.at(static_cast<std::size_t>(test.activation));
  if (test.gated) out << " gated";
  if (test.device_rows) out << " device_rows=" << *test.device_rows;
  if (test.norm) out << " norm=" << name_of(*test.norm);
  if (test.scaled_a) out << " scaled_a=" << *test.scaled_a;
  if (test.scaled_b) out << " scaled_b=" << *test.scaled_b;
  if (test.scaled_d) out << " scaled_d=" << *test.scaled_d;
  return out << " seed=" << test.seed;
}

Product::Product(const Case& test)
    : Product(
          test,
          random_matrix(
              (test.scaled_b ? Family{test.scaled_b->format} : test.family).spec(test.n, test.k),
              test.seed)) {}

Product::Product(const Case& test, const QuantizedMatrix& weights)
    : case_(test),
      weights_(weights),
      packed_memory_(device_, packed_size(weights.spec(), device_)),
      packed_(pack_into(weights, device_, packed_memory_.span())),
      a_(device_, test.a, test.m, test.k, test.placement),
      d_(device_, test.d, test.m, test.gated ? test.n / 2 : test.n, test.placement),
      options_{test.precision, test.batch_invariant} {
  a_.write(activations(test));
  if (test.beta != 0 && test.addend != Addend::in_place) {
    const std::int64_t rows = test.addend == Addend::one_row ? 1 : test.m;
    c_.emplace(device_, test.c, rows, test.n, test.placement)
        .write(gaussian(rows * test.n, test.seed + 1));
  }
  if (test.bias) {
    bias_.emplace(device_, *test.bias, 1, test.n, test.placement)
        .write(gaussian(test.n, test.seed + 2));
  }
  problem_ = {a_.view(), &packed_, d_.view(),
              epilogue_over((c_ ? *c_ : d_).view(), bias_ ? bias_->view().data : nullptr,
                            upload(device_, test.device_alpha, device_alpha_)),
              upload(device_, test.device_rows, device_rows_)};
  if (test.norm) {
    norm_.emplace(device_, *test.norm, 1, test.k, test.placement)
        .write(gaussian(test.k, test.seed + 3));
    problem_.norm = {
        {norm_->view().data, *test.norm, test.k}, 0.25F, test.seed % 2 == 0 ? 0.0F : 1.0F};
  }
  add_scaled_operands();
  reset();
}

void Product::add_scaled_operands() {
  if (const auto& kind = case_.scaled_a) {
    scaled_a_.emplace(device_, *kind, case_.m, case_.k, case_.placement);
    if (case_.m != 0)
      scaled_a_->write(random_matrix(Family{kind->format}.spec(case_.m, case_.k), case_.seed + 4));
    problem_.a = {};
    problem_.scaled_a = scaled_a_->view();
  }
  if (const auto& kind = case_.scaled_b) {
    scaled_b_.emplace(device_, *kind, case_.n, case_.k, case_.placement).write(weights_);
    weights_ = from_view(scaled_b_->fetch());
    problem_.b = nullptr;
    problem_.scaled_b = scaled_b_->view();
  }
  if (const auto& kind = case_.scaled_d) {
    problem_.scaled_d =
        scaled_d_.emplace(device_, *kind, case_.m, problem_.d.cols, case_.placement).view();
    problem_.d = {};
  }
}

Epilogue Product::epilogue_over(MatrixView c, const void* bias, const float* device_alpha) const {
  if (case_.addend == Addend::one_row) c = {c.data, c.dtype, case_.m, c.cols, 0};
  return {.alpha = case_.alpha,
          .device_alpha = device_alpha,
          .beta = case_.beta,
          .c = case_.beta != 0 ? c : MatrixView{},
          .bias = case_.bias ? VectorView{bias, *case_.bias, case_.n} : VectorView{},
          .activation = case_.activation,
          .gated = case_.gated,
          .limit = 0.5F};
}

void Product::reset() {
  if (scaled_d_) scaled_d_->clear();
  if (case_.addend == Addend::in_place) {
    d_.write(gaussian(case_.m * case_.n, case_.seed + 1));
  } else {
    d_.clear();
  }
}

Bytes Product::run() {
  reset();
  matmul(problem_, options_);
  synchronize(device_, options_.context);
  return result();
}

double Product::bound() const {
  // Outliers take int8's 1% to 3%. fp8's bound already allows for them.
  const bool coarsened =
      case_.outliers && case_.precision == Precision::fast && device_.kind == DeviceKind::cpu;
  return (coarsened ? 3 : 1) * error_bound(problem_, case_.precision);
}

testing::AssertionResult Product::verify() {
  const auto failure = [this] { return testing::AssertionFailure() << describe() << ": "; };
  if (case_.m != 0 && !is_due(kernel_name(problem_, options_), device_, case_)) {
    return failure() << "expected the forced path, and a tuned loop where it has one";
  }
  const auto rows = std::clamp<std::int64_t>(case_.device_rows.value_or(INT32_MAX), 0, case_.m);
  if (scaled_d_ ? !scaled_d_->holds_only(rows) : !d_.is_intact_beyond(rows))
    return failure() << "wrote outside D";
  const double found = error(rows);
  if (found <= bound()) return testing::AssertionSuccess();
  return failure() << "the error is " << found << "; the bound is " << bound();
}

double Product::error(std::int64_t rows) {
  Bytes result = d_.bytes();
  Problem host = {a_.written(), nullptr, d_.over(result.data()),
                  epilogue_over((c_ ? *c_ : d_).written(), bias_ ? bias_->written().data : nullptr,
                                case_.device_alpha ? &*case_.device_alpha : nullptr)};
  host.a.rows = host.d.rows = host.epilogue.c.rows = rows;
  host.norm = problem_.norm;
  if (host.norm && norm_) host.norm->weight.data = norm_->written().data;
  if (scaled_a_) host.scaled_a.emplace(scaled_a_->fetch()).rows = rows;
  if (scaled_d_) host.scaled_d.emplace(scaled_d_->fetch()).rows = rows;
  return compare_with_reference(host, weights_);
}

testing::AssertionResult Product::run_and_verify() {
  run();
  return verify();
}

std::string Product::describe() const {
  std::ostringstream text;
  text << case_ << " on " << kernel_name(problem_, options_);
  return text.str();
}

testing::AssertionResult passes(const Case& test) {
  try {
    return Product(test).run_and_verify();
  } catch (const Error& error) {
    return testing::AssertionFailure() << test << ": " << error.what();
  }
}

}  // namespace nybble::test
