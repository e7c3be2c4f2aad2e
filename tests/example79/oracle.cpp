#include "example79/oracle.hpp"

#include <cuda_fp16.h>

// Only nvcc declares these. CUTLASS names them in templates that its host reference does not use.
// NOLINTBEGIN(readability-identifier-naming)
int __dp4a(int, int, int);
unsigned __byte_perm(unsigned, unsigned, unsigned);
__half2 __hfma2(__half2, __half2, __half2);
// NOLINTEND(readability-identifier-naming)

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <cutlass/util/reference/host/gett.hpp>
#include <random>
#include <type_traits>

namespace oracle {
namespace {

namespace host = cutlass::reference::host;
using E2m1 = cutlass::float_e2m1_t;
using Ue4m3 = cutlass::float_ue4m3_t;
using Ue8m0 = cutlass::float_ue8m0_t;

template <class Element, class Layout>
auto tensor_in(Bytes& bytes, Layout layout) {
  bytes.resize(std::size_t(cute::cosize(layout)) * cute::sizeof_bits_v<Element> / 8);
  return cute::make_tensor(cute::recast_ptr<Element>(static_cast<void*>(bytes.data())), layout);
}

template <class Element>
auto elements_of(Matrix& matrix, int rows, int cols) {
  return tensor_in<Element>(
      matrix.elements,
      cute::make_layout(cute::make_shape(rows, cols, 1), cute::make_stride(cols, cute::_1{}, 0)));
}

auto shape_of(const Setting& setting) {
  return cute::make_shape(setting.m, setting.n, setting.k, 1);
}

/// Sets the first of each `group` columns to a whole number between the limits.
template <class Element, class Tensor>
void fill(Tensor tensor, int rows, int cols, int group, int low, int high, std::mt19937& engine) {
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; col += group)
      tensor(row, col, 0) =
          Element(static_cast<float>(low + static_cast<int>(engine() % (high - low + 1))));
  }
}

/// With `DScale`, D is FP4 in groups of 16.
template <class A, class B, class Scale, int kGroup, class C, class DScale = void>
Example run(const Setting& setting, std::uint32_t seed) {
  using Scales = cutlass::detail::Sm1xxBlockScaledConfig<kGroup>;
  const auto [m, n, k, alpha, beta, norm_constant] = setting;
  Example example;
  const auto a = elements_of<A>(example.a, m, k);
  const auto b = elements_of<B>(example.b, n, k);
  const auto c = elements_of<C>(example.c, m, n);
  const auto a_scales =
      tensor_in<Scale>(example.a.scales, Scales::tile_atom_to_shape_SFA(shape_of(setting)));
  const auto b_scales =
      tensor_in<Scale>(example.b.scales, Scales::tile_atom_to_shape_SFB(shape_of(setting)));
  std::mt19937 engine(seed);
  fill<A>(a, m, k, 1, -2, 2, engine);
  fill<B>(b, n, k, 1, -2, 2, engine);
  fill<C>(c, m, n, 1, -4, 4, engine);
  fill<Scale>(a_scales, m, k, kGroup, 1, 4, engine);
  fill<Scale>(b_scales, n, k, kGroup, 1, 4, engine);

  using std::remove_const_t;
  const host::GettBlockScalingMainloopParams<
      float, remove_const_t<decltype(a)>, remove_const_t<decltype(a_scales)>,
      remove_const_t<decltype(b)>, remove_const_t<decltype(b_scales)>>
      operands(a, a_scales, b, b_scales);
  using TensorC = remove_const_t<decltype(c)>;
  if constexpr (std::is_void_v<DScale>) {
    host::Gett(operands,
               host::GettBlockScalingEpilogueParams<float, float, float, TensorC, TensorC>(
                   alpha, beta, c, elements_of<C>(example.d, m, n)));
  } else {
    auto d = elements_of<E2m1>(example.d, m, n);
    auto d_scales = tensor_in<DScale>(
        example.d.scales, cutlass::detail::Sm1xxBlockScaledOutputConfig<16>::tile_atom_to_shape_SFD(
                              shape_of(setting)));
    host::Gett(operands,
               host::GettBlockScalingEpilogueParams<float, float, float, TensorC, decltype(d),
                                                    decltype(d_scales), cute::Int<16>,
                                                    host::SfStrategy::SfDGen>(
                   alpha, beta, c, d, d_scales, norm_constant));
  }
  return example;
}

/// A layout takes a lane and a value to an index in a column-major matrix.
template <class Layout>
std::vector<LaneElements::Place> places(Layout layout, int lane, int rows) {
  std::vector<LaneElements::Place> all(cute::size<1>(layout));
  for (int value = 0; value < cute::size<1>(layout); ++value)
    all[value] = {layout(lane, value) % rows, layout(lane, value) / rows};
  return all;
}

template <class Instruction>
LaneElements lane_elements_of(int lane) {
  using Traits = cute::MMA_Traits<Instruction>;
  return {places(typename Traits::ALayout{}, lane, 16), places(typename Traits::BLayout{}, lane, 8),
          places(typename Traits::CLayout{}, lane, 16),
          places(typename Traits::SFALayout{}, lane, 16)[0].row,
          places(typename Traits::SFBLayout{}, lane, 8)[0].row};
}

}  // namespace

Example run_example(char part, const Setting& setting, std::uint32_t seed) {
  using cutlass::bfloat16_t;
  switch (part) {
    case 'a': return run<E2m1, E2m1, Ue4m3, 16, bfloat16_t>(setting, seed);
    case 'b': return run<E2m1, E2m1, Ue4m3, 16, bfloat16_t, Ue8m0>(setting, seed);
    case 'c':
      return run<cutlass::float_e4m3_t, cutlass::float_e3m2_t, Ue8m0, 32, bfloat16_t>(setting,
                                                                                      seed);
    default: return run<E2m1, E2m1, Ue4m3, 16, cutlass::half_t, Ue4m3>(setting, seed);
  }
}

LaneElements lane_elements(int bits, int lane) {
  namespace scaled = cute::SM120::BLOCKSCALED;
  using E4m3 = cutlass::float_e4m3_t;
  return bits == 4
             ? lane_elements_of<scaled::SM120_16x8x64_TN_VS<E2m1, E2m1, float, Ue4m3, 16>>(lane)
             : lane_elements_of<scaled::SM120_16x8x32_TN_VS<E4m3, E4m3, float, Ue8m0, 32>>(lane);
}

}  // namespace oracle
