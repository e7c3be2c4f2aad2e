#include "backend/cuda/kernel_table.hpp"

#include <array>
#include <utility>

#include "backend/cuda/built_schemes.hpp"

namespace nybble::cuda {
namespace {

using Finder = const void* (*)(DType, int, bool);
using Finders = std::array<Finder, kSchemes.size()>;

template <Loop kLoop, std::size_t... kBuilt>
constexpr Finders finders(std::index_sequence<kBuilt...> /*built*/) {
  Finders table{};
  if constexpr (kLoop == Loop::mma || (kLoop == Loop::tma ? kBuiltTma : kBuiltBulk)) {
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
  static constexpr Finders kBulk = finders<Loop::bulk>(kBuilt);
  if (loop == Loop::mma) return kMma.at(scheme);
  return (loop == Loop::tma ? kTma : kBulk).at(scheme);
}

}  // namespace

bool is_built(Loop loop, int scheme) { return finder(loop, scheme) != nullptr; }

const void* kernel_for(Loop loop, int scheme, DType type, int tokens, bool grouped) {
  return loop == Loop::plain ? plain_entry(scheme, grouped)
                             : finder(loop, scheme)(type, tokens, grouped);
}

}  // namespace nybble::cuda
