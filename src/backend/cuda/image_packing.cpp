#include "backend/cuda/image_packing.hpp"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "backend/cuda/image_arguments.hpp"
#include "layout/packing.hpp"

namespace nybble::cuda {
namespace {

constexpr std::array kPlanes = {&FieldPlanes::codes, &FieldPlanes::scales, &FieldPlanes::offsets,
                                &FieldPlanes::block_scales, &FieldPlanes::block_mins};

/// The least power of two that no entry of the code table exceeds; 1 without a table.
double table_bound(std::span<const float> table) {
  float largest = 0;
  for (const float value : table) largest = std::max(largest, std::fabs(value));
  return largest == 0 ? 1 : std::exp2(std::ceil(std::log2(largest)));
}

/// Rows of the canonical form.
FieldPlanes band_of(const QuantizedMatrix& matrix, std::int64_t first, std::int64_t count) {
  const auto rows = [&](auto plane, int bits) {
    const std::size_t width = plane.size_bytes() / matrix.rows();
    const std::span bytes(reinterpret_cast<const std::uint8_t*>(plane.data()), plane.size_bytes());
    return Fields::rows_of(bytes.subspan(first * width, count * width), count, bits);
  };
  const Format& format = matrix.format();
  const Planes& planes = matrix.planes();
  return {rows(planes.codes, format.bits), rows(planes.scales, 8 * format.scale_bytes()),
          rows(planes.offsets, 8 * format.offset_bytes()), rows(planes.block_scales, 16),
          rows(planes.block_mins, 16)};
}

class ImagePacker {
 public:
  /// Writes the tables.
  ImagePacker(const Gpu& gpu, const MatrixSpec& spec, const Planes& tables,
              std::span<std::byte> image, const Context& context)
      : gpu_(gpu),
        context_(context),
        common_{ImageLayout(spec), image.data(), table_bound(tables.code_table), {}} {
    const FragmentMap map{spec.format.code, spec.format.bits};
    for (int slot = 0; slot < kRunSlots; ++slot) {
      for (int bit = 0; bit < map.bits(); ++bit)
        common_.origins.at(map.bit_of(slot, bit)) = static_cast<std::uint8_t>((8 * slot) + bit);
    }

    const std::int64_t start = records_end(common_.layout.packed);
    std::vector<std::byte> tail(image.size() - start);
    pack_tables(common_.layout.packed, tables, tail);
    for (std::int64_t i = 0; i < std::ssize(tables.code_table); ++i) {
      store(&tail[common_.layout.unit_table - start], i,
            static_cast<float>(tables.code_table[i] / common_.table_bound));
    }
    gpu.uploader().upload(&image[start], tail, context);
  }

  /// The host's memory is free again when this returns.
  void pack_rows(std::int64_t first, std::int64_t count, const FieldPlanes& fields,
                 std::span<const std::int32_t> source_groups = {}) const {
    ImagePacking args = common_;
    args.first_row = static_cast<int>(first);
    args.fields = fields;

    std::vector<Fields*> on_host;
    std::size_t size = source_groups.size_bytes();
    for (const auto plane : kPlanes) {
      if ((fields.*plane).size == 0 || gpu_.holds((fields.*plane).data)) continue;
      on_host.push_back(&(args.fields.*plane));
      size += (fields.*plane).size;
    }
    const std::shared_ptr<void> staging = size != 0 ? gpu_.scratch(size, context_) : nullptr;
    auto* next = static_cast<std::uint8_t*>(staging.get());
    const auto stage = [&](const void* from, std::size_t bytes) {
      gpu_.uploader().upload(next, {static_cast<const std::byte*>(from), bytes}, context_);
      return std::exchange(next, next + bytes);
    };
    if (!source_groups.empty()) {
      args.source_groups = reinterpret_cast<const std::int32_t*>(
          stage(source_groups.data(), source_groups.size_bytes()));
    }
    for (Fields* plane : on_host) plane->data = stage(plane->data, plane->size);

    const Queue queue{stream_of(context_), false};
    const std::int64_t panels = ceil_div(count, kTile.rows);
    queue.launch(tile_packing_entry(), {panels * args.layout.packed.tiles, 1, kTileRuns}, args);
    queue.launch(record_packing_entry(), {panels, 1, kRecordWarps * kLanes}, args);
  }

 private:
  const Gpu& gpu_;
  Context context_;
  ImagePacking common_;
};

}  // namespace

void pack_image(const Gpu& gpu, const FieldMatrix& matrix, std::span<std::byte> image,
                const Context& context) {
  ImagePacker(gpu, matrix.spec, matrix.tables, image, context)
      .pack_rows(0, matrix.spec.rows, matrix.fields, matrix.source_groups);
}

void pack_image(const Gpu& gpu, const QuantizedMatrix& matrix, std::span<std::byte> image,
                const Context& context, std::int64_t piece_bytes) {
  const ImagePacker packer(gpu, matrix.spec(), matrix.planes(), image, context);
  const std::int64_t row_bytes = ceil_div(std::ssize(image), round_up(matrix.rows(), kTile.rows));
  const std::int64_t step = round_up(ceil_div(piece_bytes, row_bytes), kTile.rows);
  for (std::int64_t first = 0; first < matrix.rows(); first += step) {
    const std::int64_t count = std::min(step, matrix.rows() - first);
    packer.pack_rows(first, count, band_of(matrix, first, count));
  }
  check(cudaStreamSynchronize(stream_of(context)), "packing");
}

}  // namespace nybble::cuda
