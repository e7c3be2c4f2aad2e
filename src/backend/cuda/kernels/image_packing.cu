// Packs a matrix of any format from any `Fields`. It runs once for a weight, so it reads field by
// field and moves bit by bit, and leaves gathering to the caches.

#include <limits>

#include "backend/cuda/image_arguments.hpp"
#include "backend/cuda/kernels/steps.cuh"

namespace nybble::cuda {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// One row of the source, in the order in which it is stored. Padding reads as zeros.
class SourceRow {
 public:
  NYBBLE_DEVICE SourceRow(const ImagePacking& args, int row)
      : args_(args), layout_(args.layout.packed), row_(row) {}

  [[nodiscard]] NYBBLE_DEVICE bool exists() const { return index() < layout_.spec.rows; }
  [[nodiscard]] NYBBLE_DEVICE int index() const { return args_.first_row + row_; }
  [[nodiscard]] NYBBLE_DEVICE RowRange& range() const {
    return array_at<RowRange>(args_.image, args_.layout.row_ranges)[index()];
  }

  [[nodiscard]] NYBBLE_DEVICE std::uint32_t code(int col) const {
    if (!exists() || col >= layout_.spec.stored_cols()) return 0;
    if (args_.source_groups != nullptr && layout_.spec.permuted_cols != 0)
      col = array_at<std::int32_t>(args_.image, layout_.permutation)[col];
    return col >= 0 ? args_.fields.codes.at(row_, col) : 0;
  }

  /// A scale or an offset, of a group that the matrix has.
  [[nodiscard]] NYBBLE_DEVICE std::uint32_t of_group(const Fields& fields, int group) const {
    return field(fields, args_.source_groups != nullptr ? args_.source_groups[group] : group);
  }
  [[nodiscard]] NYBBLE_DEVICE std::uint32_t field(const Fields& fields, int col) const {
    return exists() && fields.size != 0 ? fields.at(row_, col) : 0;
  }

 private:
  const ImagePacking& args_;
  const PackedLayout& layout_;
  int row_;
};

__global__ __launch_bounds__(kTileRuns) void tile_packing_kernel(
    const __grid_constant__ ImagePacking args) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialized.
  __shared__ std::uint8_t codes[kRunSlots][kTileRuns + 4];
  const PackedLayout& layout = args.layout.packed;
  const Format& format = layout.spec.format;
  const auto tiles = static_cast<unsigned>(layout.tiles);
  const auto panel = static_cast<int>(blockIdx.x / tiles);
  const auto tile = static_cast<int>(blockIdx.x % tiles);

  const bool along_rows = args.fields.codes.rows_are_near();
  const bool has_specials = format.code == Code::e4m3 || format.code == Code::e5m2;
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < kTile.rows * kTile.cols; i += kTileRuns) {
    const auto row = static_cast<int>(along_rows ? i % kTile.rows : i / kTile.cols);
    const auto col = static_cast<int>(along_rows ? i / kTile.rows : i % kTile.cols);
    const SourceRow source(args, (panel * kTile.rows) + row);
    const std::uint32_t code = source.code((tile * kTile.cols) + col);
    // Decoders read every code as a number, so a row with one that is not is marked.
    if (has_specials && !CodeReader(format.code).are_finite(code)) source.range().factor = kNaN;
    const auto [run, slot] = FragmentMap::slot_of(row, col);
    codes[slot][run] = static_cast<std::uint8_t>(code);
  }
  __syncthreads();

  const int run = thread_index();
  auto* words = array_at<std::uint32_t>(
      args.image, layout.tile_at((args.first_row / kTile.rows) + panel, tile));
#pragma unroll 1
  for (int word = 0; word < format.bits; ++word) {
    std::uint32_t bits = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const unsigned origin = args.origins[(32 * word) + bit];
      bits = __funnelshift_r(bits, codes[origin / 8][run] >> (origin % 8), 1);
    }
    words[FragmentMap{format.code, format.bits}.word_of(run, word)] = bits;
  }
}

/// What is stored for one group of one row.
struct StoredGroup {
  std::uint32_t scale = 0;
  std::uint32_t offset = 0;
  std::uint32_t block_scale = 0;
  std::uint32_t block_min = 0;
};

NYBBLE_DEVICE float float_of(Scale type, std::uint32_t bits) {
  if (type == Scale::f16) return __half2float(bits_as<__half>(static_cast<std::uint16_t>(bits)));
  return __uint_as_float(type == Scale::bf16 ? bits << 16 : bits);
}

/// A group's weights are scale * (value - zero) + bias.
class GroupTerms {
 public:
  NYBBLE_DEVICE GroupTerms(const ImagePacking& args, const StoredGroup& stored,
                           std::int64_t index_in_matrix)
      : args_(args), format_(args.layout.packed.spec.format) {
    scale_ = scale_of(stored, index_in_matrix);
    switch (format_.offset) {
      case Offset::none: zero_ = format_.code == Code::integer ? 1 << (format_.bits - 1) : 0; break;
      case Offset::zero_point: zero_ = stored.offset; break;
      case Offset::float_zero: zero_ = float_of(format_.scale, stored.offset); break;
      case Offset::bias: bias_ = float_of(format_.scale, stored.offset); break;
      case Offset::block_min:
        bias_ = -double{float_of(Scale::f16, stored.block_min)} *
                (format_.scale == Scale::block_uint4 ? stored.scale >> 4 : stored.offset);
    }
  }

  /// What the group counts for in its row's gain: infinity if a term is not finite.
  [[nodiscard]] NYBBLE_DEVICE double size() const {
    const double offset = fabs(bias_ - (scale_ * zero_)) / (1 << format_.bits);
    return offset < kInfinity ? fmax(fabs(scale_), offset) : kInfinity;
  }

  [[nodiscard]] NYBBLE_DEVICE bool makes_zero_of(std::uint32_t code) const {
    double value = code;
    if (format_.has_code_table()) {
      value = table(args_.layout.packed.code_table)[code];
    } else if (format_.code != Code::integer) {
      value = code % (1U << (format_.bits - 1));  // Zero if the small float is.
    }
    return (scale_ * (value - zero_)) + bias_ == 0;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE const float* table(std::int64_t position) const {
    return array_at<float>(args_.image, position);
  }

  [[nodiscard]] NYBBLE_DEVICE double scale_of(const StoredGroup& stored, std::int64_t index) const {
    const PackedLayout& layout = args_.layout.packed;
    const double block = float_of(Scale::f16, stored.block_scale);
    switch (format_.scale) {
      case Scale::e4m3: return CodeReader(Code::e4m3).value<8>(stored.scale);
      case Scale::e8m0: return e8m0_value(stored.scale);
      case Scale::block_int8: return block * static_cast<std::int8_t>(stored.scale);
      case Scale::block_uint4: return block * (stored.scale & 15);
      case Scale::nested:
        return (table(layout.nested_table)[stored.scale] *
                table(layout.nested_scales)[index / kNestedRun]) +
               *table(layout.nested_offset);
      default: return float_of(format_.scale, stored.scale);
    }
  }

  const ImagePacking& args_;
  const Format& format_;
  double scale_ = 0;
  double zero_ = 0;
  double bias_ = 0;
};

/// Writes this lane's element of an array, if it has any bytes.
NYBBLE_DEVICE void write_lane(std::byte* array, int bytes, std::uint32_t bits) {
  for (int i = 0; i < bytes; ++i)
    array[(lane_index() * bytes) + i] = static_cast<std::byte>(bits >> (8 * i));
}

NYBBLE_DEVICE void write_record(const PackedLayout& layout, std::byte* records, std::int64_t group,
                                const StoredGroup& stored) {
  const RecordShape& shape = layout.record;
  std::byte* record = records + shape.record_at(group);
  write_lane(record, layout.spec.format.scale_bytes(), stored.scale);
  write_lane(record + shape.scale_bytes, shape.offset_bits / 8, stored.offset);
  if (shape.offset_bits == 4) {
    const std::uint32_t both = stored.offset | (__shfl_xor_sync(kAllLanes, stored.offset, 1) << 4);
    if (lane_index() % 2 == 0)
      record[shape.scale_bytes + (lane_index() / 2)] = static_cast<std::byte>(both);
  }
  if (shape.header_bytes == 0 || group % (1 << shape.block_shift) != 0) return;
  std::byte* header = records + shape.header_at(group);
  write_lane(header, 2, stored.block_scale);
  if (layout.spec.format.offset == Offset::block_min)
    write_lane(header + (2 * kTile.rows), 2, stored.block_min);
}

/// Padding counts: it is decoded like the rest, from codes of zero, and must not overflow.
NYBBLE_DEVICE bool is_zero(const PackedLayout& layout, const SourceRow& row, int group,
                           const GroupTerms& terms) {
  const std::int64_t end = std::min((group + 1) * layout.group_cols, layout.padded_cols());
#pragma unroll 1
  for (auto col = static_cast<int>(group * layout.group_cols); col < end; ++col) {
    if (!terms.makes_zero_of(row.code(col))) return false;
  }
  return true;
}

NYBBLE_DEVICE RowRange range_of(const ImagePacking& args, const SourceRow& row, double largest) {
  const MatrixSpec& spec = args.layout.packed.spec;
  if (largest == kInfinity || row.range().factor != 0) return {1, kNaN};
  // A float offset must cancel exactly, so beside one the scale is not divided out.
  const Offset offset = spec.format.offset;
  const float gain = gain_for(
      largest, spec.groups() == 1 && (offset == Offset::none || offset == Offset::zero_point));
  double factor = args.table_bound / gain;
  const float* row_factors = array_at<float>(args.image, args.layout.packed.row_factors);
  if (spec.row_factor == RowFactor::multiplies) factor *= row_factors[row.index()];
  if (spec.row_factor == RowFactor::divides) factor /= row_factors[row.index()];
  return {gain, static_cast<float>(factor)};
}

/// Each lane has a row, and the warps take its groups in turn.
__global__ __launch_bounds__(kRecordWarps* kLanes) void record_packing_kernel(
    const __grid_constant__ ImagePacking args) {
  static_assert(kTile.rows == kLanes);
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialized.
  __shared__ double maxima[kRecordWarps][kLanes];
  const PackedLayout& layout = args.layout.packed;
  const FieldPlanes& fields = args.fields;
  const SourceRow row(args, (static_cast<int>(blockIdx.x) * kTile.rows) + lane_index());
  std::byte* records = args.image + layout.records_at(row.index() / kTile.rows);
  const std::int64_t groups = layout.spec.groups();
  const int warp = thread_index() / kLanes;

  double largest = 0;
#pragma unroll 1
  for (int group = warp; group < layout.groups; group += kRecordWarps) {
    const int block = group >> layout.record.block_shift;
    StoredGroup stored;
    if (group < groups) {
      stored = {row.of_group(fields.scales, group), row.of_group(fields.offsets, group),
                row.field(fields.block_scales, block), row.field(fields.block_mins, block)};
    }
    write_record(layout, records, group, stored);
    if (group >= groups || !row.exists()) continue;
    const GroupTerms terms(args, stored, (row.index() * groups) + group);
    if (const double size = terms.size(); size > largest)
      largest = is_zero(layout, row, group, terms) ? fmax(largest, size * kZeroGroupWeight) : size;
  }

  maxima[warp][lane_index()] = largest;
  __syncthreads();
  if (warp != 0 || !row.exists()) return;
  for (const auto& of_warp : maxima) largest = fmax(largest, of_warp[lane_index()]);
  row.range() = range_of(args, row, largest);
}

}  // namespace

const void* tile_packing_entry() { return entry_of(&tile_packing_kernel); }
const void* record_packing_entry() { return entry_of(&record_packing_kernel); }

}  // namespace nybble::cuda
