// Quantizes a linear layer, runs it on the best device, and checks the result.

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <nybble/nybble.hpp>
#include <random>
#include <vector>

int main() try {
  using nybble::DType;
  constexpr std::int64_t kM = 4;
  constexpr std::int64_t kN = 512;
  constexpr std::int64_t kK = 1024;

  std::vector<float> w(kN * kK);
  std::vector<float> x(kM * kK);
  std::vector<float> y(kM * kN);
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  std::ranges::generate(w, [&] { return normal(engine); });
  std::ranges::generate(x, [&] { return normal(engine); });

  // Once for each layer.
  const nybble::Device device = nybble::best_device();
  const nybble::QuantizedMatrix quantized =
      nybble::quantize({w.data(), DType::f32, kN, kK}, nybble::Format::parse("int4-g128"));
  const nybble::PackedMatrix packed = nybble::pack(quantized, device);

  // For each batch. An engine's activations are on the device already.
  const nybble::Buffer a(device, x.size() * sizeof(float));
  const nybble::Buffer d(device, y.size() * sizeof(float));
  const nybble::Problem problem = {
      .a = {a.data(), DType::f32, kM, kK}, .b = &packed, .d = {d.data(), DType::f32, kM, kN}};
  nybble::copy(device, a.data(), x.data(), a.size());
  nybble::matmul(problem);
  nybble::copy(device, y.data(), d.data(), d.size());

  const double error = nybble::compare_with_reference({x.data(), DType::f32, kM, kK}, quantized,
                                                      {y.data(), DType::f32, kM, kN});
  std::cout << nybble::kernel_name(problem) << ": relative error " << error << '\n';
  return error <= nybble::error_bound(DType::f32, DType::f32, nybble::Precision::exact) ? 0 : 1;
} catch (const nybble::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
