#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "checkpoint/json.hpp"
#include "support/arithmetic.hpp"
#include "support/grid.hpp"

namespace nybble {
namespace {

constexpr std::int64_t kLengthBytes = 8;

// In the order of `ElementType`.
constexpr std::array<std::string_view, 16> kTypeNames = {
    "F32", "F16", "BF16", "F64", "U8",      "I8",      "U16",     "I16",
    "U32", "I32", "U64",  "I64", "F8_E4M3", "F8_E5M2", "F8_E8M0", "BOOL"};

StoredTensor read_entry(const Json& entry, std::span<const std::uint8_t> data) {
  const std::string type_name = entry["dtype"].string();
  const Shape shape = entry["shape"].integers();
  const std::vector<std::int64_t> offsets = entry["data_offsets"].integers();
  expect(std::ssize(shape) <= kMaxRank, "it has ", shape.size(), " dimensions; the limit is ",
         kMaxRank);
  expect(offsets.size() == 2 && offsets[0] >= 0 && offsets[0] <= offsets[1],
         "'data_offsets' is not a start and an end");
  expect(offsets[1] <= std::ssize(data), "it ends at byte ", offsets[1], " of the data, which has ",
         data.size(), "; the file is cut off or damaged");

  const std::int64_t size = offsets[1] - offsets[0];
  const std::int64_t elements = element_count(entry.key(), shape);
  TensorView view{data.subspan(offsets[0]).data(), ElementType::u8, shape};
  const auto index = std::ranges::find(kTypeNames, type_name) - kTypeNames.begin();
  const bool known = index < std::ssize(kTypeNames);
  const bool nibbles = type_name == "F4" && elements > 1 && shape.back() % 2 == 0;
  if (known) {
    view.type = static_cast<ElementType>(index);
  } else if (nibbles) {
    view.shape.back() /= 2;
  } else {
    view.shape = {size};
  }
  const Tensor tensor(entry.key(), view);
  if (std::ssize(tensor.bytes()) != size) {
    fail(ErrorKind::bad_file, "it has ", size, " bytes; expected ", tensor.bytes().size(), " for ",
         type_name, " ", to_string(shape));
  }
  return {tensor, type_name, shape, !known && !nibbles};
}

/// The format allows no gap, which also shows up a header whose length is slightly off.
void check_coverage(std::vector<StoredTensor>& tensors, std::span<const std::uint8_t> data) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& stored) {
    return std::pair(stored.tensor.bytes().data(), stored.tensor.size());
  });
  std::int64_t covered = 0;
  for (const StoredTensor& stored : tensors) {
    const std::int64_t start = stored.tensor.bytes().data() - data.data();
    expect(start == covered, "tensor '", stored.tensor.name(), "' starts at byte ", start,
           " of the data; expected ", covered, ", where the one before it ends");
    covered += std::ssize(stored.tensor.bytes());
  }
  expect(covered == std::ssize(data), "the tensors take ", covered, " bytes, but the file has ",
         data.size(), " after its header");
}

}  // namespace

std::vector<StoredTensor> read_safetensors(std::span<const std::uint8_t> bytes) {
  expect(std::ssize(bytes) >= kLengthBytes, "the file has ", bytes.size(), " bytes; it is cut off");
  const auto length = load<std::uint64_t>(bytes.data());
  expect(length <= bytes.size() - kLengthBytes, "the header claims ", length,
         " bytes of the file's ", bytes.size(), "; it is cut off, or not a safetensors file");
  const Json header = Json::parse(as_text(bytes.subspan(kLengthBytes, length)));
  const auto data = bytes.subspan(kLengthBytes + length);

  std::vector<StoredTensor> tensors;
  for (const Json& entry : header.children()) {
    if (entry.key() == "__metadata__") continue;
    expect(std::ssize(entry.key()) <= kMaxNameBytes, "a tensor's name has ", entry.key().size(),
           " bytes; the limit is ", kMaxNameBytes);
    tensors.push_back(
        within("tensor '" + entry.key() + "'", [&] { return read_entry(entry, data); }));
  }
  check_coverage(tensors, data);
  return tensors;
}

ShardIndex read_index(std::string_view text) {
  ShardIndex index;
  for (const Json& entry : Json::parse(text)["weight_map"].children())
    index[entry.key()] = entry.string();
  expect(!index.empty(), "'weight_map' is missing or empty");
  return index;
}

std::string index_text(const ShardIndex& index, std::int64_t total_bytes) {
  std::string entries;
  for (const auto& [tensor, file] : index) {
    entries += concat(entries.empty() ? "" : ",", json_string(tensor), ':', json_string(file));
  }
  return indented_json(concat(R"({"metadata":{"total_size":)", std::to_string(total_bytes),
                              R"(},"weight_map":{)", entries, "}}")) +
         '\n';
}

TensorHeader TensorHeader::of(std::string name, ElementType type, Shape shape) {
  const std::int64_t bytes = element_count(name, shape) * size_of(type);
  return {std::move(name), std::string(kTypeNames.at(std::to_underlying(type))), std::move(shape),
          bytes};
}

SafetensorsWriter::SafetensorsWriter(std::filesystem::path path, std::vector<TensorHeader> tensors)
    : path_(std::move(path)), stream_(path_, std::ios::binary) {
  // With wider elements first, every tensor is aligned although there are no gaps.
  std::ranges::stable_sort(tensors, {}, [](const TensorHeader& tensor) {
    return -tensor.bytes / std::max<std::int64_t>(element_count(tensor.name, tensor.shape), 1);
  });
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::int64_t end = 0;
  for (const TensorHeader& tensor : tensors) {
    const std::int64_t begin = std::exchange(end, end + tensor.bytes);
    expect(unwritten_.try_emplace(tensor.name, Unwritten{begin, end}).second, "tensor '",
           tensor.name, "' would be written twice");
    header += concat(',', json_string(tensor.name), R"(:{"dtype":)", json_string(tensor.type_name),
                     R"(,"shape":)", to_string(tensor.shape), R"(,"data_offsets":)",
                     to_string({begin, end}), '}');
  }
  header += '}';
  header.resize(round_up(header.size(), 8), ' ');
  std::array<char, kLengthBytes> length{};
  store<std::uint64_t>(length.data(), 0, header.size());
  stream_.write(length.data(), kLengthBytes) << header;
  data_start_ = kLengthBytes + std::ssize(header);
  check_stream();
}

void SafetensorsWriter::append(const std::string& name, std::span<const std::uint8_t> bytes) {
  Unwritten& rest = unwritten_.at(name);
  if (position_ != rest.begin) stream_.seekp(data_start_ + rest.begin);
  stream_ << as_text(bytes);
  position_ = rest.begin += std::ssize(bytes);
  check_stream();
}

void SafetensorsWriter::finish() {
  for (const auto& [name, rest] : unwritten_) {
    expect(rest.begin == rest.end, path_.string(), ": tensor '", name, "' was not written whole");
  }
  stream_.close();
  check_stream();
}

void SafetensorsWriter::check_stream() const {
  if (stream_.good()) return;
  fail(ErrorKind::bad_file, path_.string(),
       ": cannot be written: ", std::generic_category().message(errno));
}

}  // namespace nybble
