#include "emulator/wgmma.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "emulator/threads.hpp"

namespace nybble::emulator {
namespace {

struct Wgmma {
  Half type;
  std::span<float> sums;
  std::array<std::uint32_t, 4> a;
  std::uint64_t b;
  int group;
};

/// What a thread has started, oldest first.
struct Pending {
  std::array<Wgmma, 16> queue;
  int count;
  int groups;  ///< That were committed.
};

Pending& pending() {
  static std::array<Pending, 1024> threads;
  return threads.at(threadIdx.x);
}

/// Elements k and k + 1 of one of B's N rows.
std::uint32_t read_pair(std::uint64_t descriptor, int row, int k) {
  const auto field = [=](int bit) { return static_cast<int>(descriptor >> bit & 0x3FFF) * 16; };
  const int address = field(0) + (row / 8 * field(32)) + (row % 8 * 128) + (2 * k);
  std::uint32_t pair = 0;
  std::memcpy(&pair, shared_bytes(address ^ (address >> 3 & 0x70), 4, 4).data(), sizeof pair);
  return pair;
}

/// Every eight of B's rows are what an `mma.m16n8k16` takes.
void execute(const Wgmma& wgmma) {
  for (int first = 0; first < 2 * std::ssize(wgmma.sums); first += 8) {
    const int row = first + (lane() / 4);
    const int k = lane() % 4 * 2;
    mma(wgmma.type, &wgmma.sums[first / 2], wgmma.a.data(),
        {read_pair(wgmma.b, row, k), read_pair(wgmma.b, row, k + 8)});
  }
}

}  // namespace

void start_wgmma(Half type, std::span<float> sums, std::span<const std::uint32_t, 4> a,
                 std::uint64_t b) {
  if (blockDim.x % (4 * kWarpSize) != 0) fault("wgmma needs whole warpgroups");
  if (b >> 62 != 1) fault("only the 128-byte swizzle is emulated");
  if ((b * 16) % 1024 >= 128) fault("a swizzled matrix must start in the first line of 1024 bytes");
  Pending& own = pending();
  own.queue.at(own.count++) = {type, sums, {a[0], a[1], a[2], a[3]}, b, own.groups};
}

void commit_wgmmas() { ++pending().groups; }

void finish_wgmmas(int pending_groups) {
  Pending& own = pending();
  while (own.count != 0 && own.queue[0].group < own.groups - pending_groups) {
    execute(own.queue[0]);
    std::shift_left(own.queue.begin(), own.queue.begin() + own.count--, 1);
  }
}

}  // namespace nybble::emulator
