#include "backend/cuda/kernel_table.hpp"

#include <array>
#include <utility>

#include "backend/cuda/built_schemes.hpp"

namespace nybble::cuda {
namespace {

using Finder = const void* (*)(DType, int);
using Finders = std::array<Finder, kSchemes.size()>;

template <Loop kLoop, std::size_t... kBuilt>
constexpr Finders finders(std::index_sequence<kBuilt...> /*built*/) {
  Finders table{};
  if constexpr (kLoop == Loop::mma || kBuiltTma) {
    ((table[scheme_index(kBuiltSchemes[kBuilt])] =
          &scheme_kernel<kLoop, scheme_index(kBuiltSchemes[kBuilt])>),
     ...);
  }
  return table;
}

Finder finder(Loop loop, int scheme) {
  constexpr std::make_index_sequence<kBuiltSchemes.size()> kBuilt;
  static constexpr Finders kMma = finders<Loop::mma>(kBuilt);
  static constexpr Finders kTma = finders<Loop::tma>(kBuilt);
  return (loop == Loop::mma ? kMma : kTma).at(scheme);
}

}  // namespace

bool is_built(Loop loop, int scheme) { return finder(loop, scheme) != nullptr; }

const void* kernel_for(Loop loop, int scheme, DType type, int tokens) {
  return loop == Loop::plain ? plain_entry(scheme) : finder(loop, scheme)(type, tokens);
}

}  // namespace nybble::cuda
