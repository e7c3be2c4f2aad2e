#include "backend/cuda/tuning_cache.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <utility>

#include "support/fail.hpp"
#include "support/os.hpp"

namespace nybble::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeading = "# format N K type precision M plan row_tiles\n";

std::string_view precision_name(Precision precision) {
  return precision == Precision::fast ? "fast" : "exact";
}

std::optional<Winner> parse_winner(const std::string& line) try {
  Winner winner;
  Job& job = winner.job;
  std::string format;
  std::string type;
  std::string precision;
  std::istringstream words(line);
  words.imbue(std::locale::classic());
  words >> format >> job.b.rows >> job.b.cols >> type >> precision >> job.tokens >> winner.plan >>
      winner.row_tiles;
  job.precision = precision == "fast" ? Precision::fast : Precision::exact;
  if (!words || precision != precision_name(job.precision)) return std::nullopt;
  job.b.format = Format::parse(format);
  job.type = parse_dtype(type);
  return winner;
} catch (const Error&) {
  return std::nullopt;
}

Winners read_winners(const fs::path& path) {
  Winners winners;
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return winners;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (std::optional<Winner> winner = parse_winner(line)) winners.push_back(std::move(*winner));
  }
  return winners;
}

/// Readers see the old file or the new one, never a part.
void write_winners(const fs::path& path, const Winners& winners) {
  if (path.empty())
    fail(ErrorKind::bad_file, "there is no folder for the tuning cache; set NYBBLE_CACHE_DIR");
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  const fs::path draft = fs::path(path).concat(concat('.', std::random_device{}()));
  std::ofstream file(draft);
  file.imbue(std::locale::classic());
  file << kHeading;
  for (const auto& [job, plan, row_tiles] : winners) {
    file << job.b.format.name() << ' ' << job.b.rows << ' ' << job.b.stored_cols() << ' '
         << name_of(job.type) << ' ' << precision_name(job.precision) << ' ' << job.tokens << ' '
         << plan << ' ' << row_tiles << '\n';
  }
  file.close();
  if (file) fs::rename(draft, path, error);
  if (file && !error) return;
  fs::remove(draft, error);
  fail(ErrorKind::bad_file, path.string(),
       ": cannot be written; set NYBBLE_CACHE_DIR to a folder that can");
}

}  // namespace

fs::path tuning_cache_path(const std::string& model, const Capabilities& gpu) {
  const char* chosen = std::getenv("NYBBLE_CACHE_DIR");
  fs::path folder = chosen != nullptr ? chosen : "";
  if (folder.empty()) {
    folder = os::cache_folder();
    if (folder.empty()) return {};
    folder /= "nybble";
  }
  std::string name = model;
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  return folder / concat("tuning-", name, '-', gpu.multiprocessors, "-sm_", gpu.architecture, '-',
                         build_digest(), ".txt");
}

TuningCache::TuningCache(fs::path path)
    : path_(std::move(path)), latest_(&versions_.emplace_back(read_winners(path_))) {}

void TuningCache::add(std::span<const Winner> found) {
  const std::scoped_lock lock(adding_);
  Winners winners = read_winners(path_);  // Another process may have added some.
  for (const Winner& winner : found) {
    std::erase_if(winners, [&](const Winner& old) {
      return differ_only_in_tokens(old.job, winner.job) && old.job.tokens == winner.job.tokens;
    });
    winners.push_back(winner);
  }
  write_winners(path_, winners);
  latest_ = &versions_.emplace_back(std::move(winners));
}

}  // namespace nybble::cuda
