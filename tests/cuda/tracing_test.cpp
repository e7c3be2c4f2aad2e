// Calls show on a profiler's timeline. This program stands in for the profiler, by NVTX's own means
// of linking a tool statically.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "support/product.hpp"

namespace {

/// Null unless this thread is recording. A range's end is noted as "end".
thread_local std::vector<std::string>* timeline = nullptr;

int note(const char* name) {
  if (timeline != nullptr) timeline->emplace_back(name);
  return 0;
}

int note_end() { return note("end"); }

int attach(NvtxGetExportTableFunc_t exports) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(exports(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(&note);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(&note_end);
  return 1;
}

}  // namespace

extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming, misc-use-internal-linkage): NVTX looks for this.
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;
}

namespace nybble::test {
namespace {

TEST(Tracing, PackAndMatmulAreRanges) {
  if (!setting("NVTX_INJECTION64_PATH").empty()) GTEST_SKIP() << "a real tool is attached";
  std::vector<std::string> seen;
  timeline = &seen;
  EXPECT_TRUE(passes({.m = 2, .n = 64, .k = 256, .a = DType::f16}));
  timeline = nullptr;
  EXPECT_THAT(seen, testing::ElementsAre("nybble::pack", "end", "nybble::matmul", "end"));
}

}  // namespace
}  // namespace nybble::test
