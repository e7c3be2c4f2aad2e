#include "backend/backend.hpp"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "backend/cpu/tile_map.hpp"
#include "layout/packing.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

std::vector<float> float_row(MatrixView matrix, std::int64_t row) {
  std::vector<float> values(matrix.cols);
  const auto* start =
      static_cast<const std::byte*>(matrix.data) + (row * matrix.stride * size_of(matrix.dtype));
  convert({start, matrix.dtype, 1, matrix.cols}, {values.data(), DType::f32, 1, matrix.cols});
  return values;
}

float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::gelu: return x / 2 * std::erfc(-0.70710678F * x);
    case Activation::gelu_tanh: return x / (1 + std::exp(-x * (1.5957691F + 0.07135482F * x * x)));
    case Activation::silu: return x / (1 + std::exp(-x));
    default: return x;
  }
}

class CpuBackend final : public Backend {
 public:
  DeviceInfo info() const override { return {{}, "CPU", "generic", num_threads()}; }
  std::shared_ptr<void> allocate(std::size_t size) const override { return os::allocate(size); }
  void copy(void* to, const void* from, std::size_t size, const Context&) const override {
    std::memmove(to, from, size);
  }
  void synchronize(const Context&) const override {}
  std::size_t packed_size(const MatrixSpec& spec) const override {
    return PackedLayout(spec, map(spec).shape()).size;
  }
  void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
            const Context& context) const override {
    pack_matrix(matrix, TileOrder(map(matrix.spec())), memory, context);
  }
  QuantizedMatrix unpack(const PackedMatrix& matrix, const Context& context) const override {
    return unpack_matrix(matrix.spec(), TileOrder(map(matrix.spec())),
                         {matrix.data(), matrix.size()}, context);
  }
  std::string kernel_name(const Problem&, const Options&) const override {
    return "cpu/generic/plain/f32";
  }
  std::size_t workspace_size(const Problem&, const Options&) const override { return 0; }

  void matmul(const Problem& problem, const Options& options) const override {
    const Epilogue& epilogue = problem.epilogue;
    const MutableMatrixView d = problem.d;
    const std::int64_t n = problem.b->rows();
    const std::int64_t k = problem.b->cols();
    std::vector<float> weights(n * k);
    unpack(*problem.b, options.context).dequantize(weights, options.context);
    const float alpha = epilogue.alpha * (epilogue.device_alpha ? *epilogue.device_alpha : 1);
    const auto bias = epilogue.bias.size != 0
                          ? float_row({epilogue.bias.data, epilogue.bias.dtype, 1, n}, 0)
                          : std::vector<float>(n);
    const std::int64_t rows =
        problem.device_rows ? std::clamp<std::int64_t>(*problem.device_rows, 0, d.rows) : d.rows;
    parallel_rows(options.context, rows, n * k, [&](std::int64_t row) {
      const auto x = float_row(problem.a, row);
      auto y = epilogue.beta != 0 ? float_row(epilogue.c, row) : std::vector<float>(n);
      for (std::int64_t j = 0; j < n; ++j) {
        double sum = 0;
        for (std::int64_t i = 0; i < k; ++i) sum += double{x[i]} * weights[(j * k) + i];
        y[j] = static_cast<float>((alpha * sum) + (epilogue.beta * y[j]) + bias[j]);
      }
      for (std::int64_t j = 0; j < d.cols; ++j) {
        y[j] = epilogue.gated ? activate(epilogue.activation, y[2 * j]) * y[(2 * j) + 1]
                              : activate(epilogue.activation, y[j]);
      }
      auto* start = static_cast<std::byte*>(d.data) + (row * d.stride * size_of(d.dtype));
      convert({y.data(), DType::f32, 1, d.cols}, {start, d.dtype, 1, d.cols});
    });
  }

 private:
  static CpuTileMap map(const MatrixSpec& spec) { return {4, spec.format.bits}; }
};

}  // namespace

const Backend& backend() {
  const char* forced = std::getenv("NYBBLE_CPU_ISA");
  if (forced != nullptr && *forced != '\0' && std::string_view(forced) != "generic") {
    fail(ErrorKind::no_device, "NYBBLE_CPU_ISA is '", forced, "'; expected generic");
  }
  static const CpuBackend instance;
  return instance;
}

std::vector<std::string> built_paths() { return {"generic"}; }

}  // namespace nybble::cpu
