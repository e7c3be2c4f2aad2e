// GGUF's block types. Each is a short function that takes one block apart.

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "format/code_stream.hpp"
#include "format/code_tables.hpp"
#include "format/import/source.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"

namespace nybble {
namespace {

using Byte = std::uint8_t;
template <int kCount>
using Bytes = std::array<Byte, kCount>;

/// ggml's way to pack: each run of `kRun` bytes holds `kRun` fields in its lowest bits, the next
/// `kRun` above them, and so on.
template <int kCount, int kBits, int kRun>
Bytes<kCount> fields(const Byte* bytes) {
  constexpr int kLayers = 8 / kBits;
  Bytes<kCount> values;
  for (int run = 0; run < kCount / kLayers; run += kRun) {
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int i = 0; i < kRun; ++i) {
        values[(run * kLayers) + (layer * kRun) + i] =
            (bytes[run + i] >> (layer * kBits)) & ((1 << kBits) - 1);
      }
    }
  }
  return values;
}

/// low + (high << kShift) + kBias, in bytes.
template <int kShift, int kBias = 0, std::size_t kCount>
std::array<Byte, kCount> joined(std::array<Byte, kCount> low,
                                const std::array<Byte, kCount>& high) {
  for (std::size_t i = 0; i < kCount; ++i) low[i] += (high[i] << kShift) + kBias;
  return low;
}

template <int kCount>
Bytes<kCount> verbatim(const Byte* bytes) {
  return load<Bytes<kCount>>(bytes);
}

/// The share of each plane that one block fills, with one code in a byte.
template <int kCols, int kScaleBytes, int kOffsetBytes = 0>
struct Block {
  Bytes<kCols> codes;
  Bytes<kScaleBytes> scales;
  Bytes<kOffsetBytes> offsets{};
  const Byte* block_scale = nullptr;
  const Byte* block_min = nullptr;
};

Block<32, 2> q4_0(const Byte* b) { return {fields<32, 4, 16>(b + 2), verbatim<2>(b)}; }

Block<32, 2, 2> q4_1(const Byte* b) {
  return {fields<32, 4, 16>(b + 4), verbatim<2>(b), verbatim<2>(b + 2)};
}

/// The fifth bits, then the nibbles.
Bytes<32> five_bit_codes(const Byte* b) {
  // In vectors throughout: loading one from narrower stores would stall.
  constexpr std::uint64_t kEachByte = 0x0101010101010101;
  Bytes<32> codes;
  for (int half = 0; half < 2; ++half) {
    // Each byte keeps one bit of a copy, and the sum carries that bit to the byte's top.
    const WordPair copies = {b[2 * half] * kEachByte, b[(2 * half) + 1] * kEachByte};
    const WordPair tops = (copies & 0x8040201008040201) + (0x7F * kEachByte);
    const WordPair nibbles = (load<WordPair>(b + 4) >> (4 * half)) & (15 * kEachByte);
    store(codes.data(), half, nibbles | ((tops >> 3) & (16 * kEachByte)));
  }
  return codes;
}

Block<32, 2> q5_0(const Byte* b) { return {five_bit_codes(b + 2), verbatim<2>(b)}; }

Block<32, 2, 2> q5_1(const Byte* b) {
  return {five_bit_codes(b + 4), verbatim<2>(b), verbatim<2>(b + 2)};
}

Block<32, 2> q8_0(const Byte* b) {
  return {joined<0, 128>(verbatim<32>(b + 2), {}), verbatim<2>(b)};
}

Block<256, 16> q2_k(const Byte* b) {
  return {fields<256, 2, 32>(b + 16), verbatim<16>(b), {}, b + 80, b + 82};
}

Block<256, 16> q3_k(const Byte* b) {
  return {joined<2>(fields<256, 2, 32>(b + 32), fields<256, 1, 32>(b)),
          joined<4, -32>(fields<16, 4, 8>(b + 96), fields<16, 2, 4>(b + 104)),
          {},
          b + 108};
}

/// Q4_K and Q5_K begin with d, m, and eight 6-bit scales and minima in 12 bytes.
Block<256, 8, 8> with_k_header(const Byte* b, const Bytes<256>& codes) {
  Block<256, 8, 8> block{codes, {}, {}, b, b + 2};
  const Byte* packed = b + 4;
  for (int j = 0; j < 4; ++j) {
    block.scales[j] = packed[j] & 63;
    block.offsets[j] = packed[j + 4] & 63;
    block.scales[j + 4] = (packed[j + 8] & 15) | (packed[j] >> 6 << 4);
    block.offsets[j + 4] = (packed[j + 8] >> 4) | (packed[j + 4] >> 6 << 4);
  }
  return block;
}

Block<256, 8, 8> q4_k(const Byte* b) { return with_k_header(b, fields<256, 4, 32>(b + 16)); }

Block<256, 8, 8> q5_k(const Byte* b) {
  return with_k_header(b, joined<4>(fields<256, 4, 32>(b + 48), fields<256, 1, 32>(b + 16)));
}

Block<256, 16> q6_k(const Byte* b) {
  return {joined<4>(fields<256, 4, 64>(b), fields<256, 2, 32>(b + 128)),
          verbatim<16>(b + 192),
          {},
          b + 208};
}

Block<256, 8> iq4_xs(const Byte* b) {
  return {fields<256, 4, 16>(b + 8),
          joined<4, -32>(fields<8, 4, 1>(b + 4), fields<8, 2, 1>(b + 2)),
          {},
          b};
}

Block<32, 1> mxfp4(const Byte* b) { return {fields<32, 4, 16>(b + 1), verbatim<1>(b)}; }

Block<64, 4> nvfp4(const Byte* b) {
  Block<64, 4> block{fields<64, 4, 8>(b + 4), verbatim<4>(b)};
  // ggml's scales are unsigned, and it reads the code of NaN as zero.
  for (Byte& scale : block.scales) {
    require(scale != 0xFF, "an NVFP4 block has the scale 0xFF; expected an unsigned E4M3");
    scale = scale == 0x7F ? 0 : scale & 0x7F;
  }
  return block;
}

template <auto kTakeApart>
void read_rows(Grid<const Byte> from, const MatrixSpec& spec, const MutablePlanes& planes,
               const Context& context) {
  constexpr std::int64_t kCols = sizeof(kTakeApart(nullptr).codes);
  const std::int64_t blocks = spec.cols / kCols;
  const std::int64_t block_bytes = from.cols() / blocks;
  parallel_for(context, spec.rows, kBandRows, [&](std::int64_t begin, std::int64_t end) {
    std::vector<Byte> row_codes(spec.cols);
    // Stores of bytes could change anything else, so the loop works on copies.
    const MutablePlanes to = planes;
    const std::span codes = row_codes;
    for (std::int64_t row = begin; row < end; ++row) {
      const Byte* next = from.row(row).data();
      for (std::int64_t i = 0, count = blocks, step = block_bytes; i < count; ++i, next += step) {
        const auto block = kTakeApart(next);
        const std::int64_t index = (row * count) + i;
        store(codes.data(), i, block.codes);
        store(to.scales.data(), index, block.scales);
        if (!block.offsets.empty()) store(to.offsets.data(), index, block.offsets);
        if (block.block_scale != nullptr)
          to.block_scales[index] = load<std::uint16_t>(block.block_scale);
        if (block.block_min != nullptr) to.block_mins[index] = load<std::uint16_t>(block.block_min);
      }
      compress_codes(codes, spec.format.bits, Grid(to.codes, spec.rows).row(row));
    }
  });
}

struct BlockType {
  std::string_view convention;
  int cols;
  int bytes;
  void (*read)(Grid<const Byte>, const MatrixSpec&, const MutablePlanes&, const Context&);
};

constexpr std::array<BlockType, 14> kBlockTypes = {{
    {"q4_0", 32, 18, read_rows<q4_0>},
    {"q4_1", 32, 20, read_rows<q4_1>},
    {"q5_0", 32, 22, read_rows<q5_0>},
    {"q5_1", 32, 24, read_rows<q5_1>},
    {"q8_0", 32, 34, read_rows<q8_0>},
    {"q2_k", 256, 84, read_rows<q2_k>},
    {"q3_k", 256, 110, read_rows<q3_k>},
    {"q4_k", 256, 144, read_rows<q4_k>},
    {"q5_k", 256, 176, read_rows<q5_k>},
    {"q6_k", 256, 210, read_rows<q6_k>},
    {"iq4_nl", 32, 18, read_rows<q4_0>},
    {"iq4_xs", 256, 136, read_rows<iq4_xs>},
    {"gguf-mxfp4", 32, 17, read_rows<mxfp4>},
    {"gguf-nvfp4", 64, 36, read_rows<nvfp4>},
}};

}  // namespace

bool is_ggml_convention(std::string_view convention) {
  return std::ranges::count(kBlockTypes, convention, &BlockType::convention) != 0;
}

PendingMatrix plan_ggml_blocks(std::string_view convention, const Arguments& arguments) {
  const BlockType& type = *std::ranges::find(kBlockTypes, convention, &BlockType::convention);
  const Tensor& blocks = arguments.tensor("blocks");
  blocks.expect_type({ElementType::u8});
  require(blocks.cols() % type.bytes == 0, "tensor '", blocks.name(), "' has rows of ",
          blocks.cols(), " bytes; expected whole ", convention, " blocks of ", type.bytes);

  const RowFactors global_scale = RowFactors::from(arguments, blocks.rows());
  const MatrixSpec spec{Format::parse(convention.substr(convention.find('-') + 1)), blocks.rows(),
                        blocks.cols() / type.bytes * type.cols, global_scale.role};
  spec.validate();
  return {spec.rows, spec.cols,
          [=, from = Grid(blocks.bytes(), spec.rows)](const Shard& shard, const Context& context) {
            const QuantizedMatrix whole(spec, [&](const MutablePlanes& planes) {
              if (spec.format.code == Code::iq4)
                std::ranges::copy(kIq4Table, planes.code_table.begin());
              global_scale.fill(planes.row_factors);
              type.read(from, spec, planes, context);
            });
            return slice(whole, shard, context);
          }};
}

}  // namespace nybble
