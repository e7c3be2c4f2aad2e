#include "emulator/instructions.hpp"

#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "emulator/memory.hpp"
#include "emulator/threads.hpp"

namespace nybble::emulator {
namespace {

constexpr std::uint32_t kSharedStart = 1024;  // The driver keeps what lies below.

struct Exchange {
  std::uint64_t value;
  int source = 0;
  std::uint64_t result = 0;
};

void shuffle_lanes(Exchange* const* lanes) {
  for (Exchange* own : std::span(lanes, kWarpSize)) {
    if (own == nullptr) continue;
    const Exchange* source = lanes[own->source];
    own->result = source != nullptr ? source->value : ~std::uint64_t{0};
  }
}

void match_lanes(Exchange* const* lanes) {
  for (Exchange* own : std::span(lanes, kWarpSize)) {
    for (int i = 0; i < kWarpSize && own != nullptr; ++i)
      own->result |= lanes[i] != nullptr && lanes[i]->value == own->value ? 1U << i : 0;
  }
}

void poll_lanes(Exchange* const* lanes) {
  unsigned votes = 0;
  for (int i = 0; i < kWarpSize; ++i) votes |= lanes[i] != nullptr ? lanes[i]->value << i : 0;
  for (Exchange* own : std::span(lanes, kWarpSize)) {
    if (own != nullptr) own->result = votes;
  }
}

template <class Operands>
void require_whole_warp(Operands* const* lanes) {
  if (std::count(lanes, lanes + kWarpSize, nullptr) != 0) fault("a lane has exited too early");
}

struct MatrixLoad {
  const std::byte* row;
  std::array<std::uint32_t, 4> result{};
};

// Lane 8i + r names row r of matrix i, and lanes 4r to 4r + 3 receive it.
void load_matrix_rows(MatrixLoad* const* lanes) {
  require_whole_warp(lanes);
  for (int to = 0; to < kWarpSize; ++to) {
    for (int i = 0; i < 4; ++i)
      std::memcpy(&lanes[to]->result[i], lanes[(8 * i) + (to / 4)]->row + (to % 4 * 4), 4);
  }
}

const auto kHalfValues = [] {
  std::array<float, 1 << 16> values{};
  for (std::size_t bits = 0; bits < values.size(); ++bits)
    values[bits] = __half2float(__half_raw{static_cast<std::uint16_t>(bits)});
  return values;
}();

float widen(Half type, std::uint32_t pair, int index) {
  const std::uint32_t bits = pair >> (16 * index) & 0xFFFF;
  return type == Half::f16 ? kHalfValues[bits] : std::bit_cast<float>(bits << 16);
}

struct Product {
  Half type;
  float* sums;
  const std::uint32_t* a;
  std::array<std::uint32_t, 2> b;
};

void multiply_fragments(Product* const* lanes) {
  require_whole_warp(lanes);
  float a[16][16];  // [k][row]
  float b[8][16];   // [column][k]
  for (int i = 0; i < kWarpSize; ++i) {
    const Product& own = *lanes[i];
    for (int element = 0; element < 2; ++element) {
      const int k = (i % 4 * 2) + element;
      for (int r = 0; r < 4; ++r)
        a[k + (r / 2 * 8)][(i / 4) + (r % 2 * 8)] = widen(own.type, own.a[r], element);
      for (int r = 0; r < 2; ++r) b[i / 4][k + (r * 8)] = widen(own.type, own.b[r], element);
    }
  }
  float products[8][16] = {};  // [column][row]
  for (int k = 0; k < 16; ++k) {
    for (int column = 0; column < 8; ++column) {
      for (int row = 0; row < 16; ++row) products[column][row] += a[k][row] * b[column][k];
    }
  }
  for (int i = 0; i < kWarpSize; ++i) {
    for (int r = 0; r < 4; ++r)
      lanes[i]->sums[r] += products[(i % 4 * 2) + (r % 2)][(i / 4) + (r / 2 * 8)];
  }
}

}  // namespace

std::uint32_t shared_address(const void* pointer) {
  const std::ptrdiff_t offset = static_cast<const std::byte*>(pointer) - shared_memory().data();
  if (offset < 0 || offset > std::ssize(shared_memory()))
    fault("%p is not in dynamic shared memory", pointer);
  return kSharedStart + static_cast<std::uint32_t>(offset);
}

std::span<std::byte> shared_bytes(std::uint32_t address, std::size_t size, std::size_t alignment) {
  const std::span memory = shared_memory();
  const std::size_t offset = address - kSharedStart;
  if (offset + size > memory.size())
    fault("%zu bytes at %zu are outside the %zu of shared memory", size, offset, memory.size());
  if (address % alignment != 0) fault("misaligned shared address %zu", offset);
  return memory.subspan(offset, size);
}

void await_previous_kernel() { device_memory().set_open(true); }

void copy_async(std::uint32_t to, const void* from, int size, int read) {
  if (read < 0 || read > size) fault("cp.async cannot read %d of %d bytes", read, size);
  if (reinterpret_cast<std::uintptr_t>(from) % size != 0) fault("misaligned address %p", from);
  if (read != 0 && !device_memory().holds(from, read)) fault("illegal address %p", from);
  start_copy(shared_bytes(to, size, size),
             {static_cast<const std::byte*>(from), static_cast<std::size_t>(read)});
}

std::uint64_t shuffle(unsigned mask, std::uint64_t value, int source) {
  Exchange exchange{value, source};
  join_warp<shuffle_lanes>(mask, exchange);
  return exchange.result;
}

unsigned match(unsigned mask, std::uint64_t value) {
  Exchange exchange{value};
  join_warp<match_lanes>(mask, exchange);
  return exchange.result;
}

unsigned ballot(unsigned mask, bool vote) {
  Exchange exchange{vote ? 1U : 0U};
  join_warp<poll_lanes>(mask, exchange);
  return exchange.result;
}

std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  const std::uint64_t bytes = (std::uint64_t{high} << 32) | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    std::uint32_t byte = bytes >> (8 * (selector & 7)) & 0xFF;
    if ((selector & 8) != 0) byte = (byte >> 7) * 0xFF;
    result |= byte << (8 * i);
  }
  return result;
}

uint4 load_matrices(std::uint32_t row_address) {
  MatrixLoad load{shared_bytes(row_address, 16, 16).data()};
  join_warp<load_matrix_rows>(kWholeWarp, load);
  return std::bit_cast<uint4>(load.result);
}

void mma(Half type, float* sums, const std::uint32_t* a,
         uint2 b) {  // NOLINT(*-non-const-parameter)
  Product product{type, sums, a, {b.x, b.y}};
  join_warp<multiply_fragments>(kWholeWarp, product);
}

}  // namespace nybble::emulator
