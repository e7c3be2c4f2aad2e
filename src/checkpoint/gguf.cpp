#include "checkpoint/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "checkpoint/json.hpp"
#include "checkpoint/layer.hpp"
#include "support/arithmetic.hpp"
#include "support/grid.hpp"

namespace nybble {
namespace {

struct GgmlType {
  std::uint32_t id;
  std::string_view name;
  int block_cols;
  int block_bytes;
  ElementType element = ElementType::u8;
};

constexpr GgmlType plain(std::uint32_t id, std::string_view name, int bytes, ElementType element) {
  return {id, name, 1, bytes, element};
}

constexpr std::array<GgmlType, 34> kGgmlTypes = {{
    plain(0, "f32", 4, ElementType::f32),
    plain(1, "f16", 2, ElementType::f16),
    plain(24, "i8", 1, ElementType::i8),
    plain(25, "i16", 2, ElementType::i16),
    plain(26, "i32", 4, ElementType::i32),
    plain(27, "i64", 8, ElementType::i64),
    plain(28, "f64", 8, ElementType::f64),
    plain(30, "bf16", 2, ElementType::bf16),
    {2, "q4_0", 32, 18},
    {3, "q4_1", 32, 20},
    {6, "q5_0", 32, 22},
    {7, "q5_1", 32, 24},
    {8, "q8_0", 32, 34},
    {9, "q8_1", 32, 36},
    {10, "q2_k", 256, 84},
    {11, "q3_k", 256, 110},
    {12, "q4_k", 256, 144},
    {13, "q5_k", 256, 176},
    {14, "q6_k", 256, 210},
    {15, "q8_k", 256, 292},
    {16, "iq2_xxs", 256, 66},
    {17, "iq2_xs", 256, 74},
    {18, "iq3_xxs", 256, 98},
    {19, "iq1_s", 256, 50},
    {20, "iq4_nl", 32, 18},
    {21, "iq3_s", 256, 110},
    {22, "iq2_s", 256, 82},
    {23, "iq4_xs", 256, 136},
    {29, "iq1_m", 256, 56},
    {34, "tq1_0", 256, 54},
    {35, "tq2_0", 256, 66},
    {39, "gguf-mxfp4", 32, 17},
    {40, "gguf-nvfp4", 64, 36},
    {41, "q1_0", 128, 18},
}};

/// Reads a header from its start, and never past the end of the file.
class Cursor {
 public:
  explicit Cursor(std::span<const std::uint8_t> bytes) : rest_(bytes), size_(bytes.size()) {}

  [[nodiscard]] std::uint64_t position() const { return size_ - rest_.size(); }

  /// Checks a count of items, of at least `item_bytes` each, before anything is sized by it.
  void expect_room(std::uint64_t count, std::uint64_t item_bytes, std::string_view what) const {
    expect(count <= rest_.size() / item_bytes, "the header claims ", count, " ", what, " at byte ",
           position(), " of ", size_, "; the file is cut off or damaged");
  }
  std::span<const std::uint8_t> take(std::uint64_t count, std::uint64_t item_bytes = 1) {
    expect_room(count, item_bytes, item_bytes == 1 ? "more bytes" : "values");
    return std::exchange(rest_, rest_.subspan(count * item_bytes)).first(count * item_bytes);
  }
  template <class T>
  T read() {
    return load<T>(take(sizeof(T)).data());
  }
  std::string_view string() { return as_text(take(read<std::uint64_t>())); }

 private:
  std::span<const std::uint8_t> rest_;
  std::uint64_t size_;
};

/// Passes over metadata values. Returns a lone number's bits, and otherwise 0.
// NOLINTNEXTLINE(misc-no-recursion): arrays nest, to a depth that is checked.
std::uint64_t read_values(Cursor& cursor, std::uint32_t type, std::uint64_t count, int depth) {
  constexpr std::uint32_t kString = 8;
  constexpr std::uint32_t kArray = 9;
  // By type. Strings and arrays take at least this much.
  constexpr std::array<int, 13> kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};
  expect(type < kBytes.size(), "a metadata value has the unknown type ", type);
  expect(depth <= kMaxRank, "metadata arrays are nested over ", kMaxRank, " deep");
  if (type != kString && type != kArray) {
    const auto bytes = cursor.take(count, kBytes[type]);
    std::uint64_t value = 0;
    if (count == 1) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }
  cursor.expect_room(count, kBytes[type], "values");
  for (std::uint64_t i = 0; i < count; ++i) {
    if (type == kString) {
      cursor.string();
      continue;
    }
    const auto item_type = cursor.read<std::uint32_t>();
    read_values(cursor, item_type, cursor.read<std::uint64_t>(), depth + 1);
  }
  return 0;
}

struct TensorEntry {
  std::string name;
  Shape shape;
  std::uint32_t type = 0;
  std::uint64_t offset = 0;
};

TensorEntry read_entry(Cursor& cursor) {
  const std::string_view name = cursor.string();
  expect(std::ssize(name) <= kMaxNameBytes, "a tensor's name has ", name.size(),
         " bytes; the limit is ", kMaxNameBytes);
  const std::string quoted = json_string(name);
  const auto rank = cursor.read<std::uint32_t>();
  expect(rank <= kMaxRank, "tensor ", quoted, " has ", rank, " dimensions; the limit is ",
         kMaxRank);
  TensorEntry entry{std::string(name), Shape(rank)};
  for (std::uint32_t i = rank; i > 0; --i) entry.shape[i - 1] = cursor.read<std::int64_t>();
  element_count(name, entry.shape);
  entry.type = cursor.read<std::uint32_t>();
  entry.offset = cursor.read<std::uint64_t>();
  return entry;
}

StoredTensor locate(const TensorEntry& entry, std::span<const std::uint8_t> data) {
  const auto index = std::ranges::find(kGgmlTypes, entry.type, &GgmlType::id) - kGgmlTypes.begin();
  if (index == std::ssize(kGgmlTypes)) {
    return {{entry.name, {nullptr, ElementType::u8, {0}}},
            concat("ggml type ", entry.type),
            entry.shape,
            true};
  }
  const GgmlType& type = kGgmlTypes[index];
  Shape shape = entry.shape;
  if (type.block_cols > 1) {
    expect(!shape.empty() && shape.back() % type.block_cols == 0, "tensor '", entry.name,
           "' has shape ", to_string(shape), "; expected rows of whole ", type.name, " blocks of ",
           type.block_cols);
    shape.back() = shape.back() / type.block_cols * type.block_bytes;
  }
  const std::uint64_t size = element_count(entry.name, shape) * size_of(type.element);
  expect(entry.offset <= data.size() && size <= data.size() - entry.offset, "tensor '", entry.name,
         "' takes ", size, " bytes from byte ", entry.offset, " of the data, which has ",
         data.size(), "; the file is cut off or damaged");
  return {{entry.name, {data.subspan(entry.offset).data(), type.element, shape}},
          std::string(type.name),
          entry.shape};
}

/// Tensors follow each other with only padding between them, so a wrong shape or type shows.
void check_coverage(std::span<const StoredTensor> tensors, std::span<const TensorEntry> entries,
                    std::uint64_t alignment) {
  std::uint64_t next = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::uint64_t offset = entries[i].offset;
    const bool after_unknown_type = i > 0 && tensors[i - 1].opaque;
    expect(offset == next || after_unknown_type, "tensor '", entries[i].name, "' starts at byte ",
           offset, " of the data; expected ", next, ", after the one before it");
    next = round_up(offset + tensors[i].tensor.bytes().size(), alignment);
  }
}

void describe_blocks(Layer& layer, const StoredTensor& stored, const StoredTensor* global_scale) {
  const Shape& shape = stored.shape;
  layer.info.source = stored.type_name;
  layer.info.experts = shape.size() == 3 ? shape.front() : 0;
  layer.info.rows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  layer.info.cols = shape.back();
  if (!is_ggml_convention(stored.type_name)) {
    layer.become_unsupported(concat("GGUF's ", stored.type_name, " is not supported"));
  } else if (shape.size() > 3) {
    layer.become_unsupported(
        concat("its shape is ", to_string(shape), "; expected a matrix or a stack of them"));
  } else {
    layer.convention = stored.type_name;
    const Tensor& blocks = stored.tensor;
    layer.arguments.tensors.emplace(
        "blocks", blocks.rank() == 1 ? blocks.reshaped({1, blocks.size()}) : blocks);
    if (global_scale != nullptr && stored.type_name == "gguf-nvfp4") {
      layer.arguments.tensors.emplace("global_scale", global_scale->tensor);
    }
    within(layer.place(), [&] { layer.become_quantized(); });
  }
}

}  // namespace

GgufFile read_gguf(std::span<const std::uint8_t> bytes) {
  expect(as_text(bytes).starts_with("GGUF"), "the file does not begin with 'GGUF'");
  Cursor cursor(bytes);
  cursor.take(4);
  const auto version = cursor.read<std::uint32_t>();
  if (version != 2 && version != 3) {
    fail(ErrorKind::unsupported,
         version != 0 && version % 0x10000 == 0 ? "big-endian GGUF"
                                                : concat("GGUF version ", version),
         " is not supported; expected little-endian version 2 or 3");
  }
  const auto tensor_count = cursor.read<std::uint64_t>();
  const auto key_count = cursor.read<std::uint64_t>();
  expect(tensor_count <= kMaxTensors, "the header claims ", tensor_count, " tensors; the limit is ",
         kMaxTensors);
  expect(key_count <= kMaxTensors, "the header claims ", key_count, " metadata keys; the limit is ",
         kMaxTensors);

  std::uint64_t alignment = 32;
  std::uint64_t split_count = 1;
  for (std::uint64_t i = 0; i < key_count; ++i) {
    const std::string_view key = cursor.string();
    const std::uint64_t value = read_values(cursor, cursor.read<std::uint32_t>(), 1, 0);
    if (key == "general.alignment") alignment = value;
    if (key == "split.count") split_count = value;
  }
  expect(std::has_single_bit(alignment) && alignment <= kMaxDimension, "'general.alignment' is ",
         alignment, "; expected a power of two");
  expect(split_count <= UINT16_MAX, "'split.count' is ", split_count, "; the limit is ",
         UINT16_MAX);

  constexpr int kLeastEntryBytes = 24;
  cursor.expect_room(tensor_count, kLeastEntryBytes, "tensors");
  std::vector<TensorEntry> entries(tensor_count);
  for (TensorEntry& entry : entries) entry = read_entry(cursor);
  std::ranges::stable_sort(entries, {}, &TensorEntry::offset);
  const auto data =
      bytes.subspan(std::min<std::uint64_t>(round_up(cursor.position(), alignment), bytes.size()));
  GgufFile file{{}, static_cast<int>(split_count)};
  for (const TensorEntry& entry : entries) file.tensors.push_back(locate(entry, data));
  check_coverage(file.tensors, entries, alignment);
  return file;
}

std::vector<Layer> gguf_layers(const ModelFiles& model) {
  std::vector<Layer> layers;
  for (const auto& [name, stored] : model.tensors) {
    const Tensor& tensor = stored.tensor;
    const std::string module = name.substr(0, name.rfind('.'));
    Layer layer = Layer::named(name, model.file_of(stored));
    layer.info.projection = true;
    if (element_count(name, stored.shape) == 0 || stored.shape.empty()) continue;
    if (tensor.type() == ElementType::u8) {
      describe_blocks(layer, stored, model.find(module + ".scale"));
    } else if (is_float(tensor.type()) && !name.ends_with(".bias") &&
               (tensor.rank() == 2 || (tensor.rank() == 3 && module.ends_with("_exps")))) {
      layer.become_float(tensor);
    } else {
      continue;
    }
    if (const StoredTensor* bias = model.find(module + ".bias")) layer.bias = bias->tensor;
    layers.push_back(std::move(layer));
  }
  return layers;
}

}  // namespace nybble
