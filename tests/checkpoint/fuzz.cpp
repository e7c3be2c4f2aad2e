// Opens damaged copies of the sample models and loads every layer. Anything but a result or an
// `Error` is a failure; the sanitizers see to memory. Usage: checkpoint_fuzz [ROUNDS [SEED]]

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <random>

#include "checkpoint/sample_files.hpp"
#include "nybble/checkpoint.hpp"
#include "nybble/error.hpp"
#include "support/os.hpp"

// Stand-ins for the system. AddressSanitizer knows where a heap block ends, but not a mapping.
namespace nybble {

std::shared_ptr<void> os::allocate(std::size_t size) {
  // No sample is large, so nothing that is read from one may be.
  if (size > (std::size_t{8} << 20)) throw std::length_error("a large allocation");
  return std::shared_ptr<std::byte[]>(new std::byte[size]());
}

os::Mapping os::map_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error) throw Error(ErrorKind::bad_file, error.message());
  const std::shared_ptr<void> memory(new std::byte[size], std::default_delete<std::byte[]>());
  std::ifstream(path, std::ios::binary).read(static_cast<char*>(memory.get()), size);
  return {{static_cast<const std::uint8_t*>(memory.get()), size}, memory};
}

bool os::is_forked_child() { return true; }

Buffer::Buffer(Device /*device*/, std::size_t size, const Context& /*context*/)
    : memory_(os::allocate(size)), size_(size) {}

void copy(Device /*device*/, void* /*to*/, const void* /*from*/, std::size_t /*size*/,
          const Context& /*context*/) {
  throw std::logic_error("a file's tensor was taken to be on a GPU");
}

}  // namespace nybble

namespace nybble::test {
namespace {

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t limit) { return engine_() % limit; }
  template <class Range>
  auto& any_of(Range& range) {
    return *std::next(range.begin(), below(range.size()));
  }

  /// Leaves the container sound, so that the damage reaches the importers.
  void change(SampleTensors& tensors) {
    constexpr std::array kTypes = {"F32", "F16", "BF16", "I32",     "I64",
                                   "I16", "I8",  "U8",   "F8_E4M3", "F8_E4M3FNUZ"};
    constexpr std::array kExtents = {0, 1, 2, 3, 4, 7, 8, 16, 24, 31, 32, 33, 64, 130};
    auto& [name, tensor] = any_of(tensors);
    const std::size_t choice = below(8);
    if (choice == 0) tensor.type = any_of(kTypes);
    if (choice == 1)
      tensor.shape.insert(tensor.shape.begin() + below(tensor.shape.size() + 1), below(3));
    if (choice == 2 && !tensor.shape.empty()) tensor.shape.pop_back();
    if (choice == 3 && !tensor.shape.empty()) any_of(tensor.shape) = any_of(kExtents);
    if (choice == 4) damage(tensor.bytes.empty() ? tensor.bytes = "12345678" : tensor.bytes);
    if (choice == 5 && !tensor.shape.empty()) {  // One extent changes wherever it occurs.
      const std::int64_t from = any_of(tensor.shape);
      const std::int64_t to = any_of(kExtents);
      for (auto& entry : tensors) std::ranges::replace(entry.second.shape, from, to);
    }
    if (choice == 6 && tensors.size() > 1) tensors.erase(std::string(name));
  }

  /// Damages the first bytes, where the header is.
  void damage(std::string& bytes) {
    constexpr std::array<std::int64_t, 12> kNumbers = {
        0, 1, -1, 3, 9, 255, 1 << 16, 1 << 30, INT32_MAX, 1LL << 32, 1LL << 61, INT64_MAX};
    constexpr std::array kWords = {"null", "[]",  "{}",    "\"\"", "true", "1e999",
                                   "0.5",  "NaN", "[[1]]", "\\",   "\xFF"};
    if (bytes.empty()) return;
    const std::size_t at = below(std::min<std::size_t>(bytes.size(), 600));
    const std::size_t digit = std::min(bytes.find_first_of("0123456789", at), bytes.size());
    const std::size_t digits = bytes.find_first_not_of("0123456789", digit) - digit;
    const std::size_t width = std::min(std::size_t{1} << below(4), bytes.size() - at);
    switch (below(6)) {
      case 0: bytes[at] = static_cast<char>(bytes[at] ^ (1 << below(8))); break;
      case 1: bytes.replace(at, width, bytes_of<std::int64_t>({any_of(kNumbers)}), 0, width); break;
      case 2: bytes.resize(below(2) == 0 ? at : below(bytes.size())); break;
      case 3: bytes.replace(digit, digits, any_of(kWords)); break;
      default: bytes.replace(digit, digits, std::to_string(any_of(kNumbers)));
    }
  }

  /// Damages a safetensors header, and mends the length before it.
  void damage_header(std::string& file) {
    const std::size_t end = file.find("}  ") + 3;
    std::string header = file.substr(8, end - 8);
    damage(header);
    file.replace(0, end, bytes_of<std::uint64_t>({header.size()}) + header);
  }

 private:
  std::mt19937_64 engine_;
};

void write_damaged(SampleModel model, Mutator& mutator, const Folder& folder) {
  const std::size_t target = mutator.below(8);
  for (std::size_t i = target < 4 ? 1 + mutator.below(3) : 0; i > 0; --i)
    mutator.change(model.tensors);
  if (target == 4) mutator.damage(model.config);
  folder.write(model);
  std::string file = model.gguf ? gguf_file(model.tensors) : safetensors_file(model.tensors);
  if (target < 5) return;
  if (model.gguf || target == 5) {
    mutator.damage(file);
  } else if (target == 6) {
    mutator.damage_header(file);
  } else {
    std::string index =
        R"({"weight_map":{")" + model.tensors.begin()->first + R"(":"part-1.safetensors"}})";
    mutator.damage(index);
    folder.write("model.safetensors.index.json", index);
    std::filesystem::rename(folder / "model.safetensors", folder / "part-1.safetensors");
    return;
  }
  folder.write(model.gguf ? "model.gguf" : "model.safetensors", file);
}

/// Returns how many layers could be read.
int read_everything(const Checkpoint& checkpoint) {
  int read = 0;
  for (const LayerInfo& layer : checkpoint.layers()) {
    const auto expert = layer.experts != 0 ? std::optional(layer.experts - 1) : std::nullopt;
    try {
      if (layer.kind == LayerKind::floating) {
        const FloatMatrix matrix = checkpoint.load_float(layer.name, expert);
        std::vector<float> values(layer.rows * layer.cols);
        convert(matrix.view, {values.data(), DType::f32, layer.rows, layer.cols});
      } else {
        const QuantizedMatrix matrix = checkpoint.load(layer.name, expert);
        std::vector<double> row(layer.cols);
        matrix.dequantize_row(layer.rows - 1, row);
      }
      const VectorView bias = checkpoint.bias(layer.name, expert);
      std::vector<float> values(bias.size);
      convert({bias.data, bias.dtype, 1, bias.size}, {values.data(), DType::f32, 1, bias.size});
      ++read;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::invalid_argument) throw std::logic_error(error.what());
    }
  }
  return read;
}

int fuzz(std::uint64_t rounds, std::uint64_t first_seed) {
  const auto models = sample_models();
  std::uint64_t refused = 0;
  std::uint64_t layers = 0;
  for (std::uint64_t seed = first_seed; seed < first_seed + rounds; ++seed) {
    Mutator mutator(seed);
    const Folder folder;
    write_damaged(mutator.any_of(models).second, mutator, folder);
    try {
      layers += read_everything(Checkpoint(folder.path()));
    } catch (const Error&) {
      ++refused;
    } catch (const std::exception& error) {
      std::cerr << "seed " << seed << ": " << error.what() << '\n';
      return 1;
    }
  }
  std::cout << rounds << " models: " << refused << " refused, " << layers << " layers read\n";
  // A run in which nearly all or nothing is refused has tested little.
  return rounds < 100 || (refused > rounds / 10 && layers > rounds / 10) ? 0 : 1;
}

}  // namespace
}  // namespace nybble::test

int main(int argc, char** argv) {
  return nybble::test::fuzz(argc > 1 ? std::stoull(argv[1]) : 3000,
                            argc > 2 ? std::stoull(argv[2]) : 0);
}
