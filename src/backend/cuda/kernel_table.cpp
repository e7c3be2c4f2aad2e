#include "backend/cuda/kernel_table.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "backend/cuda/built_schemes.hpp"

namespace nybble::cuda {
namespace {

constexpr bool is_built(Loop loop) {
  return loop == Loop::mma || (loop == Loop::tma ? kBuiltTma : kBuiltBulk);
}

template <Loop kLoop, int... kBatch>
const void* search(const KernelKey& key, std::integer_sequence<int, kBatch...> /*batches*/) {
  const void* kernel = nullptr;
  if constexpr (is_built(kLoop)) std::ignore = ((kernel = batch_kernel<kLoop, kBatch>(key)) || ...);
  return kernel;
}

}  // namespace

bool is_built(Loop loop, int scheme) {
  return is_built(loop) && std::ranges::count(kBuiltSchemes, kSchemes.at(scheme).name) != 0;
}

const void* kernel_for(Loop loop, const KernelKey& key) {
  constexpr std::make_integer_sequence<int, kBatches> kAll;
  if (loop == Loop::plain) return plain_entry(key.scheme, key.grouped);
  if (loop == Loop::mma) return search<Loop::mma>(key, kAll);
  return loop == Loop::tma ? search<Loop::tma>(key, kAll) : search<Loop::bulk>(key, kAll);
}

}  // namespace nybble::cuda
