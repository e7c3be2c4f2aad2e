#include "nybble/quantize.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "format/block_quantizer.hpp"
#include "format/code_stream.hpp"
#include "format/global_scale.hpp"
#include "format/group_quantizer.hpp"
#include "format/scaled_view.hpp"
#include "support/parallel.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

template <DType kType>
void widen(const void* from, std::span<float> to) {
  for (std::int64_t k = 0; k < std::ssize(to); ++k) to[k] = load_float(from, kType, k);
}

void read_finite_row(MatrixView weights, std::int64_t row, std::span<float> to) {
  const void* from =
      static_cast<const std::byte*>(weights.data) + (row * weights.stride * size_of(weights.dtype));
  switch (weights.dtype) {
    case DType::f32: widen<DType::f32>(from, to); break;
    case DType::f16: widen<DType::f16>(from, to); break;
    case DType::bf16: widen<DType::bf16>(from, to); break;
  }
  int infinite = 0;
  for (const float x : to) infinite |= std::isfinite(x) ? 0 : 1;
  if (infinite == 0) return;
  const auto bad = std::ranges::find_if_not(to, [](float x) { return std::isfinite(x); });
  fail(ErrorKind::invalid_argument, "the weight at [", row, ",", bad - to.begin(), "] is ", *bad,
       "; expected finite weights");
}

/// ggml's own arithmetic, step by step, so that the bytes equal those of its tools.
class GgmlQuantizer {
 public:
  explicit GgmlQuantizer(const Format& format)
      : format_(format), middle_(static_cast<float>(1 << (format.bits - 1))) {}

  /// The terms are not rounded yet: ggml chooses the codes before it stores them.
  [[nodiscard]] Fit fit(Weights weights) const {
    const Range range = Range::of(weights);
    Fit fit{.zero = middle_};
    if (format_.offset == Offset::bias) {
      fit = {.scale = (range.high - range.low) / ((2 * middle_) - 1), .bias = range.low};
    } else if (format_.bits == 8) {
      fit.scale = std::fabs(range.magnitude()) / (middle_ - 1);
    } else {
      float peak = range.high > -range.low ? range.high : range.low;
      if (range.high == -range.low) {
        peak = *std::ranges::find_if(weights, [&](float x) { return std::fabs(x) == range.high; });
      }
      fit.scale = peak / -middle_;
    }
    fit.scale_bits = encode_f16(fit.scale);
    return fit;
  }

  void encode(Weights weights, Fit fit, std::span<std::uint8_t> codes) const {
    const float inverse = std::isfinite(1 / fit.scale) ? 1 / fit.scale : 0;
    if (format_.bits == 8) {
      std::ranges::transform(weights, codes.begin(), [inverse](float weight) {
        // Halves round away from zero. Adding a whole half would round up the float just below it.
        const float steps = weight * inverse;
        return static_cast<std::uint8_t>(
            128 + static_cast<int>(steps + std::copysign(0.49999997F, steps)));
      });
      return;
    }
    std::ranges::transform(weights, codes.begin(), [=, top = (2 * middle_) - 1](float weight) {
      const float steps = ((weight - fit.bias) * inverse) + (fit.zero + 0.5F);
      return static_cast<std::uint8_t>(static_cast<int>(std::min(steps, top)));
    });
  }

 private:
  Format format_;
  float middle_;
};

/// The rules that also run on devices.
struct LibraryQuantizer {
  BlockQuantizer blocks;
  float global;

  [[nodiscard]] Fit fit(Weights weights) const {
    const BlockScale scale = blocks.fit(magnitude_bits(Range::of(weights).magnitude()), global);
    return {.scale_bits = scale.bits, .multiplier = scale.multiplier};
  }
  void encode(Weights weights, Fit fit, std::span<std::uint8_t> codes) const {
    std::ranges::transform(weights, codes.begin(), [fit, *this](float weight) {
      return static_cast<std::uint8_t>(blocks.code(weight, {fit.scale_bits, fit.multiplier}));
    });
  }
};

bool is_a_librarys(ScaleRule rule) {
  return rule == ScaleRule::cutlass || rule == ScaleRule::torchao;
}

void store_fit(const Fit& fit, const Format& format, const MutablePlanes& planes,
               std::int64_t index) {
  if (!is_float(format.scale)) {
    planes.scales[index] = static_cast<std::uint8_t>(fit.scale_bits);
    return;
  }
  const DType dtype = dtype_of(format.scale);
  if (dtype == DType::f32) {
    store(planes.scales.data(), index, fit.scale_bits);
  } else {
    store(planes.scales.data(), index, static_cast<std::uint16_t>(fit.scale_bits));
  }
  const float limit = dtype == DType::f16 ? 65504 : std::numeric_limits<float>::max();
  if (std::isnan(fit.scale) || std::max(std::fabs(fit.scale), std::fabs(fit.bias)) > limit) {
    fail(ErrorKind::invalid_argument, "the weights are too large for ", name_of(dtype), " scales");
  }
  if (format.offset == Offset::zero_point) {
    planes.offsets[index] = static_cast<std::uint8_t>(fit.zero);
  } else if (format.offset != Offset::none) {
    store_float(planes.offsets.data(), dtype, index,
                format.offset == Offset::bias ? fit.bias : fit.zero);
  }
}

/// Quantizes rows that share their scales: one, but for formats such as fp8-block.
template <class Quantizer>
void quantize_band(const Quantizer& quantizer, Grid<float> band, std::int64_t first_row,
                   const MatrixSpec& spec, const MutablePlanes& planes, Grid<std::uint8_t> codes) {
  const std::int64_t groups = spec.groups();
  std::vector<float> gathered;
  for (std::int64_t g = 0; g < groups; ++g) {
    const std::int64_t first = g * spec.group_cols();
    const std::int64_t count = std::min(spec.group_cols(), spec.cols - first);
    const auto group_in = [&](std::int64_t i) {
      return Weights(band.row(i).subspan(first, count));
    };
    gathered.clear();
    for (std::int64_t i = 0; band.rows() > 1 && i < band.rows(); ++i) {
      gathered.insert(gathered.end(), group_in(i).begin(), group_in(i).end());
    }
    const Fit fit = quantizer.fit(band.rows() > 1 ? gathered : group_in(0));
    for (std::int64_t i = 0; i < band.rows(); ++i) {
      store_fit(fit, spec.format, planes, ((first_row + i) * groups) + g);
      quantizer.encode(group_in(i), fit, codes.row(i).subspan(first, count));
    }
  }
  for (std::int64_t i = 0; i < band.rows(); ++i) {
    compress_codes(codes.row(i), spec.format.bits,
                   Grid(planes.codes, spec.rows).row(first_row + i));
  }
}

template <class Quantizer>
void quantize_rows(const Quantizer& quantizer, MatrixView weights, const MatrixSpec& spec,
                   const MutablePlanes& planes, const Context& context) {
  const std::int64_t height = std::min<std::int64_t>(spec.format.scale_rows, spec.rows);
  const std::int64_t padded_cols = round_up(spec.cols, 8);
  parallel_for(context, spec.rows, round_up<std::int64_t>(16, height),
               [&](std::int64_t begin, std::int64_t end) {
                 std::vector<float> floats(height * spec.cols);
                 std::vector<std::uint8_t> codes(height * padded_cols);
                 for (std::int64_t row = begin; row < end; row += height) {
                   const Grid band(floats.data(), std::min(height, end - row), spec.cols,
                                   spec.cols);
                   for (std::int64_t i = 0; i < band.rows(); ++i)
                     read_finite_row(weights, row + i, band.row(i));
                   quantize_band(quantizer, band, row, spec, planes, {codes, height});
                 }
               });
}

void check_quantizable(MatrixView weights, const Format& format, const QuantizeOptions& options) {
  MatrixSpec{format, weights.rows, weights.cols}.validate();
  require(weights.data != nullptr, "the weights' data is null");
  require(weights.stride >= weights.cols || weights.rows == 1, "the weights' row stride is ",
          weights.stride, "; expected at least K = ", weights.cols);
  if (format.has_blocks() || format.scale == Scale::nested ||
      (format.has_code_table() && format.code != Code::nf4)) {
    fail(ErrorKind::unsupported, format.name(),
         " can be imported but has no quantizer; expected an ",
         "int, nf4, nvfp4, MX or fp8 format, q4_0, q4_1, q5_0, q5_1 or q8_0");
  }
  if (is_a_librarys(options.scale_rule) && !is_block_scaled(format)) {
    fail(ErrorKind::invalid_argument, "the scale rules cutlass and torchao do not apply to ",
         format.name(), "; expected nvfp4, an MX format or fp8");
  }
  if (!options.global_scale) return;
  require(format.scale == Scale::e4m3, "a global scale is given, but ", format.name(),
          " has none; expected nvfp4");
  require(std::isnormal(*options.global_scale) && *options.global_scale > 0, "the global scale is ",
          *options.global_scale, "; expected a positive finite number");
}

float largest_magnitude(MatrixView weights, const Context& context) {
  std::vector<float> of_row(weights.rows);
  parallel_for(context, weights.rows, 16, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> floats(weights.cols);
    for (std::int64_t row = begin; row < end; ++row) {
      read_finite_row(weights, row, floats);
      of_row[row] = Range::of(floats).magnitude();
    }
  });
  return std::ranges::max(of_row);
}

/// Takes `magnitude` to the largest code at the largest block scale.
float fitting_global_scale(float magnitude, const Format& format) {
  float top = format.code == Code::integer ? static_cast<float>(1 << (format.bits - 1)) - 1 : 1;
  if (const Minifloat* minifloat = minifloat_of(format.code))
    top = MinifloatCodebook{*minifloat}.largest;
  return std::max(magnitude / (top * MinifloatCodebook{kE4M3}.largest),
                  std::numeric_limits<float>::min());
}

/// Refuses a global scale that halves the largest weight, or makes every block's scale subnormal.
void check_global_scale(float global, float magnitude, const Format& format) {
  if (magnitude == 0) return;
  constexpr float kSmallestNormal = 0x1p-6F;
  const float fitting = fitting_global_scale(magnitude, format);
  const float least = fitting / 2;
  const float most = fitting * (MinifloatCodebook{kE4M3}.largest / kSmallestNormal);
  require(global >= least && global <= most, "the global scale is ", global,
          ", with which the E4M3 scales ", global < least ? "saturate" : "underflow",
          " for weights up to ", magnitude, "; expected ", least, " to ", most,
          ". It multiplies: compressed-tensors' weight_global_scale is its inverse");
}

}  // namespace

ScaleRule parse_scale_rule(std::string_view name) {
  std::string spelled = to_lower(name);
  std::ranges::replace(spelled, '_', '-');
  if (spelled == "standard") return ScaleRule::standard;
  if (spelled == "no-clipping") return ScaleRule::no_clipping;
  if (spelled == "cutlass") return ScaleRule::cutlass;
  if (spelled == "torchao") return ScaleRule::torchao;
  require(spelled == "least-error", "unknown scale rule '", name,
          "'; expected standard, no-clipping, least-error, cutlass or torchao");
  return ScaleRule::least_error;
}

float default_global_scale(std::span<const MatrixView> matrices, const Format& format,
                           const Context& context) {
  float magnitude = 0;
  for (const MatrixView& weights : matrices)
    magnitude = std::max(magnitude, largest_magnitude(weights, context));
  return magnitude == 0 ? 1 : fitting_global_scale(magnitude, format);
}

QuantizedMatrix quantize(MatrixView weights, const Format& format, const QuantizeOptions& options) {
  check_quantizable(weights, format, options);
  // Those libraries take any global scale, and by default 1.
  if (options.global_scale && !is_a_librarys(options.scale_rule))
    check_global_scale(*options.global_scale, largest_magnitude(weights, options.context), format);
  MatrixSpec spec{format, weights.rows, weights.cols};
  float global = 1;
  if (format.scale == Scale::e4m3) {
    spec.row_factor = RowFactor::multiplies;
    global = options.global_scale ? *options.global_scale
                                  : default_global_scale({&weights, 1}, format, options.context);
  }
  return {spec, [&](const MutablePlanes& planes) {
            const auto run = [&](const auto& quantizer) {
              quantize_rows(quantizer, weights, spec, planes, options.context);
            };
            std::ranges::fill(planes.row_factors, global);
            const ScaleRule rule = options.scale_rule;
            if (is_a_librarys(rule)) {
              run(LibraryQuantizer{{format, rule, false}, global});
            } else if (format.code == Code::nf4) {
              std::ranges::copy(kNf4Table, planes.code_table.begin());
              run(GroupQuantizer(format, Nf4Codebook{}, rule, global));
            } else if (const Minifloat* minifloat = minifloat_of(format.code)) {
              run(GroupQuantizer(format, MinifloatCodebook{*minifloat}, rule, global));
            } else if (format.ggml && format.scale == Scale::f16 && rule == ScaleRule::standard &&
                       (format.offset == Offset::none ||
                        (format.offset == Offset::bias && format.bits != 8))) {
              run(GgmlQuantizer(format));
            } else {
              const IntegerCodebook codebook{static_cast<float>((1 << format.bits) - 1)};
              run(GroupQuantizer(format, codebook, rule, global));
            }
          }};
}

}  // namespace nybble
