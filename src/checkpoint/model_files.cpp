#include "checkpoint/model_files.hpp"

#include <algorithm>
#include <iomanip>
#include <set>
#include <utility>

#include "checkpoint/gguf.hpp"
#include "checkpoint/safetensors.hpp"
#include "support/text.hpp"

namespace nybble {
namespace {

namespace fs = std::filesystem;

/// A file named "<stem>-00001-of-00003<extension>".
struct ShardName {
  std::string stem;
  int count;
  std::string extension;

  static std::optional<ShardName> parse(const fs::path& path) {
    const std::string name = path.stem().string();
    constexpr std::size_t kLength = std::string_view("-00001-of-00003").size();
    if (name.size() < kLength) return std::nullopt;
    const std::string tail = to_lower(name.substr(name.size() - kLength));
    const std::optional<int> count = parse_int(tail.substr(10));
    if (!tail.starts_with('-') || !parse_int(tail.substr(1, 5)) || tail.substr(6, 4) != "-of-" ||
        !count || *count < 1) {
      return std::nullopt;
    }
    return ShardName{name.substr(0, name.size() - kLength), *count, path.extension().string()};
  }
};

void add_tensors(ModelFiles& model, std::vector<StoredTensor> tensors) {
  for (StoredTensor& stored : tensors) {
    stored.file = static_cast<int>(model.files.size()) - 1;
    const std::string name = stored.tensor.name();
    const auto [entry, added] = model.tensors.try_emplace(name, std::move(stored));
    if (!added) {
      fail(ErrorKind::bad_file, "tensor '", name, "' is already in ", model.file_of(entry->second));
    }
  }
  expect(std::ssize(model.tensors) <= kMaxTensors, "the model has over ", kMaxTensors, " tensors");
}

/// Returns how many files a GGUF file says that its model has.
int add_file(ModelFiles& model, const fs::path& wanted) {
  const fs::path path = in_any_case(wanted);
  const os::Mapping mapping = os::map_file(path);
  model.files.push_back({path, mapping});
  const auto bytes = mapping.bytes;
  return within(path.string(), [&] {
    const std::string_view text = as_text(bytes);
    expect(!text.starts_with("version https://git-lfs"),
           "this is a Git LFS pointer, not the weights; run 'git lfs pull'");
    const bool gguf = text.starts_with("GGUF") || has_ending(path, ".gguf");
    if (model.files.size() == 1 && gguf) model.container = ModelFiles::Container::gguf;
    if (model.container == ModelFiles::Container::safetensors) {
      if (text.starts_with("PK\3\4")) {
        fail(ErrorKind::unsupported, "this is a zip or PyTorch file; expected safetensors or GGUF");
      }
      add_tensors(model, read_safetensors(bytes));
      return 1;
    }
    GgufFile file = read_gguf(bytes);
    add_tensors(model, std::move(file.tensors));
    return file.split_count;
  });
}

void add_shards(ModelFiles& model, const ShardName& shard) {
  for (int index = 1; index <= shard.count; ++index) {
    add_file(model,
             model.folder / shard_file_name(shard.stem, index, shard.count, shard.extension));
  }
}

void add_indexed(ModelFiles& model, const fs::path& index_path) {
  const os::Mapping index = os::map_file(index_path);
  const auto file_of_tensor =
      within(index_path.string(), [&] { return read_index(as_text(index.bytes)); });
  std::set<std::string> names;
  for (const auto& [tensor, file] : file_of_tensor) names.insert(file);
  for (const fs::path name : names) {
    expect(!name.has_root_path() && std::count(name.begin(), name.end(), "..") == 0,
           index_path.string(), ": the shard '", name.string(), "' is outside the model's folder");
    add_file(model, model.folder / name);
  }
  for (const auto& [tensor, file] : file_of_tensor) {
    if (model.find(tensor) == nullptr) {
      fail(ErrorKind::bad_file, (model.folder / file).string(), ": tensor '", tensor,
           "' is missing, though the index lists it");
    }
  }
}

void add_named_file(ModelFiles& model, const fs::path& path) {
  const std::optional<ShardName> shard = ShardName::parse(path);
  const int split_count = add_file(model, path);
  model.lone_shard = shard && model.container == ModelFiles::Container::safetensors;
  if (split_count <= 1) return;
  expect(shard && shard->count == split_count, path.string(), ": this is one of ", split_count,
         " files; expected them side by side, named like ",
         shard_file_name("model", 1, split_count, ".gguf"));
  model.files.clear();
  model.tensors.clear();
  add_shards(model, *shard);
}

std::vector<fs::path> files_ending(const fs::path& folder, std::string_view ending) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const bool hidden = entry.path().filename().string().starts_with('.');
    if (has_ending(entry, ending) && !hidden) paths.push_back(entry.path());
  }
  expect(!error, folder.string(), ": cannot be read: ", error.message());
  std::ranges::sort(paths);
  return paths;
}

/// The one file, or the one set of shards, that a folder without an index holds.
void add_only_model(ModelFiles& model, std::span<const fs::path> paths) {
  expect(!paths.empty(), model.folder.string(), ": this folder has no .safetensors or .gguf file");
  const std::optional<ShardName> shard = ShardName::parse(paths.front());
  for (const fs::path& path : paths.subspan(1)) {
    const std::optional<ShardName> other = ShardName::parse(path);
    expect(shard && other && other->stem == shard->stem && other->count == shard->count,
           model.folder.string(), ": this folder has both ", paths.front().filename().string(),
           " and ", path.filename().string(), ", and no index; name the file to open");
  }
  if (shard) {
    add_shards(model, *shard);
  } else {
    add_named_file(model, paths.front());
  }
}

/// In the order in which transformers looks, then whatever else can only be one model.
void add_folder(ModelFiles& model) {
  const auto safetensors = files_ending(model.folder, ".safetensors");
  const auto indexes = files_ending(model.folder, ".safetensors.index.json");
  const fs::path single = in_any_case(model.folder / "model.safetensors");
  const fs::path index = in_any_case(model.folder / kIndexFileName);
  if (std::ranges::count(safetensors, single) != 0) {
    add_named_file(model, single);
  } else if (indexes.size() == 1 || std::ranges::count(indexes, index) != 0) {
    add_indexed(model, indexes.size() == 1 ? indexes.front() : index);
  } else {
    add_only_model(model, safetensors.empty() ? files_ending(model.folder, ".gguf") : safetensors);
  }
}

}  // namespace

ModelFiles ModelFiles::open(const fs::path& path) {
  ModelFiles model;
  std::error_code error;
  if (fs::is_directory(path, error)) {
    model.folder = path;
    add_folder(model);
    return model;
  }
  // Links are not followed to find the folder: in a cache they lead to a store of nameless blobs.
  model.folder = path.parent_path();
  if (has_ending(path, ".index.json")) {
    add_indexed(model, path);
  } else {
    add_named_file(model, path);
  }
  return model;
}

const StoredTensor* ModelFiles::find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found != tensors.end() ? &found->second : nullptr;
}

fs::path in_any_case(const fs::path& path) {
  std::error_code error;
  if (fs::exists(fs::symlink_status(path, error))) return path;
  const std::string name = to_lower(path.filename().string());
  std::vector<fs::path> matches;
  for (const fs::path& other : fs::directory_iterator("." / path.parent_path(), error)) {
    if (to_lower(other.filename().string()) == name) matches.push_back(other.filename());
  }
  expect(matches.size() <= 1, path.string(),
         ": several files have this name in other letter cases");
  return matches.empty() ? path : path.parent_path() / matches.front();
}

bool has_ending(const fs::path& path, std::string_view ending) {
  return to_lower(path.string()).ends_with(ending);
}

std::string shard_file_name(std::string_view stem, int index, int count,
                            std::string_view extension) {
  return concat(stem, '-', std::setfill('0'), std::setw(5), index, "-of-", std::setw(5), count,
                extension);
}

}  // namespace nybble
