#include "backend/cuda/uploader.hpp"

#include <algorithm>
#include <cstring>
#include <thread>
#include <vector>

#include "backend/cuda/runtime.hpp"
#include "support/parallel.hpp"

namespace nybble::cuda {
namespace {

constexpr std::size_t kPinnedBytes = 16 << 20;
constexpr std::size_t kThreadBytes = 256 << 10;

/// Four threads nearly fill the bus. OpenMP would wake its whole team for each part and spin until
/// the last is done, which is many times slower where other processes are loading too.
class FewThreads final : public ThreadPool {
 public:
  [[nodiscard]] int concurrency() const override { return std::min(num_threads(), 4); }
  void run(int count, Task task, void* argument) override {
    std::vector<std::jthread> others;
    for (int index = 1; index < count; ++index) others.emplace_back(task, argument, index);
    task(argument, 0);
  }
};

void send(void* to, const void* from, std::size_t size, const Context& context) {
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_of(context)), "uploading");
  check(cudaStreamSynchronize(stream_of(context)), "uploading");
}

}  // namespace

void Uploader::upload(void* to, std::span<const std::byte> from, const Context& context) {
  if (from.size() <= kThreadBytes) return send(to, from.data(), from.size(), context);
  const std::scoped_lock lock(using_pinned_);
  if (pinned_ == nullptr) {
    int index = 0;
    check(cudaGetDevice(&index), "reading the current device");
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, kPinnedBytes, cudaHostAllocDefault), "pinning host memory");
    pinned_ = {memory, [index](void* block) { release_on(index, [&] { cudaFreeHost(block); }); }};
  }
  FewThreads few;
  const Context threads{.pool = context.pool != nullptr ? context.pool : &few};
  auto* pinned = static_cast<std::byte*>(pinned_.get());
  for (std::size_t done = 0; done < from.size(); done += kPinnedBytes) {
    const auto part = from.subspan(done, std::min(kPinnedBytes, from.size() - done));
    parallel_for(threads, std::ssize(part), kThreadBytes,
                 [=](std::int64_t begin, std::int64_t end) {
                   std::memcpy(pinned + begin, &part[begin], end - begin);
                 });
    send(static_cast<std::byte*>(to) + done, pinned, part.size(), context);
  }
}

}  // namespace nybble::cuda
