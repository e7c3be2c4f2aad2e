#include "backend/backend.hpp"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "backend/cpu/choice.hpp"
#include "backend/cpu/driver.hpp"
#include "backend/cpu/paths.hpp"
#include "layout/packing.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Path& path) : path_(path) {}

  [[nodiscard]] DeviceInfo info() const override {
    return {{}, processor_name(), std::string(path_.name), num_threads()};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const override {
    return os::allocate(size);
  }
  void copy(void* to, const void* from, std::size_t size,
            const Context& /*context*/) const override {
    std::memmove(to, from, size);
  }
  void synchronize(const Context& /*context*/) const override {}

  [[nodiscard]] std::size_t packed_size(const MatrixSpec& spec) const override {
    return PackedLayout(spec, tile_map(spec).shape()).size;
  }
  void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
            const Context& context) const override {
    pack_matrix(matrix, TileOrder(tile_map(matrix.spec())), memory, context);
  }
  [[nodiscard]] QuantizedMatrix unpack(const PackedMatrix& matrix,
                                       const Context& context) const override {
    return unpack_matrix(matrix.spec(), TileOrder(tile_map(matrix.spec())),
                         {matrix.data(), matrix.size()}, context);
  }

  [[nodiscard]] std::string kernel_name(const Problem& problem,
                                        const Options& options) const override {
    return cpu::kernel_name(path_, choose_loop(path_, problem, options));
  }
  [[nodiscard]] std::size_t workspace_size(const Problem& problem,
                                           const Options& options) const override {
    return scratch_size(path_, problem, concurrency(options.context));
  }

  void matmul(const Problem& problem, const Options& options) const override {
    // Read once, since another thread may change it.
    const int threads = concurrency(options.context);
    const std::size_t size = scratch_size(path_, problem, threads);
    const Loop& loop = *choose_loop(path_, problem, options).loop;
    if (options.workspace.size() >= size) {
      multiply(path_, loop, problem, options.context, threads, options.workspace.data());
      return;
    }
    // Taken out while in use: a pool that steals work may start another call on this thread.
    thread_local Buffer kept;
    Buffer scratch = std::exchange(kept, {});
    if (scratch.size() < size) scratch = Buffer({}, size);
    multiply(path_, loop, problem, options.context, threads,
             static_cast<std::byte*>(scratch.data()));
    kept = std::move(scratch);
  }

 private:
  [[nodiscard]] CpuTileMap tile_map(const MatrixSpec& spec) const {
    return {path_.floats->lanes, spec.format.bits};
  }

  const Path& path_;
};

std::string_view forced_path() {
  const char* name = std::getenv("NYBBLE_CPU_ISA");
  return name != nullptr ? name : "";
}

}  // namespace

const Backend& backend() {
  static const CpuBackend instance(select_path(forced_path()));
  return instance;
}

std::vector<std::string> built_paths() {
  std::vector<std::string> names;
  for (const Path& path : paths()) names.emplace_back(path.name);
  return names;
}

}  // namespace nybble::cpu
