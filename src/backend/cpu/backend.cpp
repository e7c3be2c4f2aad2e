#include "backend/backend.hpp"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "backend/cpu/choice.hpp"
#include "backend/cpu/driver.hpp"
#include "backend/cpu/groups.hpp"
#include "backend/cpu/paths.hpp"
#include "backend/cpu/scaled.hpp"
#include "backend/problem.hpp"
#include "layout/packing.hpp"
#include "support/fail.hpp"
#include "support/os.hpp"
#include "support/parallel.hpp"

namespace nybble::cpu {
namespace {

/// Memory that a thread keeps between calls. It is taken out while in use, since a pool that steals
/// work may start another call on this thread.
class KeptBuffer {
 public:
  explicit KeptBuffer(std::size_t size) : buffer_(std::exchange(kept(), {})) {
    if (buffer_.size() < size) buffer_ = Buffer({}, size);
  }
  KeptBuffer(const KeptBuffer&) = delete;
  KeptBuffer& operator=(const KeptBuffer&) = delete;
  ~KeptBuffer() { kept() = std::move(buffer_); }

  [[nodiscard]] void* data() const { return buffer_.data(); }

 private:
  static Buffer& kept() {
    thread_local Buffer buffer;
    return buffer;
  }

  Buffer buffer_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Path& path) : path_(path), orders_(path.floats->lanes) {}

  [[nodiscard]] DeviceInfo info() const override {
    return {{}, processor_name(), std::string(path_.name), num_threads()};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const override {
    return os::allocate(size);
  }
  [[nodiscard]] std::shared_ptr<void> borrow(std::size_t size,
                                             const Context& /*context*/) const override {
    const auto buffer = std::make_shared<KeptBuffer>(size);
    return {buffer, buffer->data()};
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

  [[nodiscard]] std::vector<std::string> kernel_names(std::span<const Problem> problems,
                                                      const Options& options) const override {
    std::vector<std::string> names;
    for (const Problem& problem : problems) {
      if (problem.m() != 0) names.push_back(loop_name(problem, options));
    }
    return names;
  }
  [[nodiscard]] std::size_t workspace_size(std::span<const Problem> problems,
                                           const Options& options) const override {
    return scratch_size(problems, options);
  }
  void matmul(std::span<const Problem> problems, const Options& options) const override {
    drive(problems, options);
  }

  [[nodiscard]] std::string kernel_name(const DeviceGroup& group,
                                        const Options& options) const override {
    // The choice reads only types and sizes, so a view without memory stands for either kind of B.
    Problem largest = group.pattern;
    (largest.scaled_a ? largest.scaled_a->rows : largest.a.rows) = group.max_m;
    largest.scaled_b = {
        .format = spec_of_b(largest).format, .rows = group.max_n, .cols = group.max_k};
    return loop_name(largest, options);
  }
  [[nodiscard]] std::size_t workspace_size(const DeviceGroup& group,
                                           const Options& options) const override {
    return scratch_size(group, options);
  }
  void matmul(const DeviceGroup& group, const Options& options) const override {
    drive(group, options);
  }

  /// Each expert's loop follows from its own rows. This names that of the average one in use.
  [[nodiscard]] std::string kernel_name(const ExpertProblem& problem,
                                        const Options& options) const override {
    const PackedMatrix weights = (*problem.b)[0];
    const std::int64_t rows = ceil_div(problem.order.size(), problem.order.experts);
    return loop_name(share_of(problem, weights, 0, 0, rows), options);
  }
  [[nodiscard]] std::size_t workspace_size(const ExpertProblem& problem,
                                           const Options& options) const override {
    return scratch_size(problem, options);
  }
  void matmul(const ExpertProblem& problem, const Options& options) const override {
    drive(problem, options);
  }

  void sort_by_expert(const Routing& routing, const ExpertOrder& order,
                      const Context& /*context*/) const override {
    sort_slots(routing, order);
  }
  void combine_experts(MatrixView outputs, const ExpertOrder& order, MatrixView weights,
                       MutableMatrixView y, const Context& context) const override {
    parallel_rows(context, order.tokens, order.top_k * y.cols, [&](std::int64_t token) {
      path_.floats->rows.combine(outputs, order.positions + (token * order.top_k), weights, y,
                                 token);
    });
  }
  void quantize_into(MatrixView from, const MutableScaledView& to, ScaleRule rule,
                     const Context& context) const override {
    quantize_rows(path_.floats->rows, from, to, rule, context);
  }
  void find_global_scale(MatrixView matrix, const Format& format, float* to,
                         const Context& context) const override {
    *to = global_scale_of(path_.floats->rows, matrix, format, context);
  }

 private:
  [[nodiscard]] std::string loop_name(const Problem& problem, const Options& options) const {
    return cpu::kernel_name(path_, choose_loop(path_, problem, options));
  }

  template <class Work>
  [[nodiscard]] std::size_t scratch_size(const Work& work, const Options& options) const {
    return room_for(path_, work).bytes(concurrency(options.context));
  }

  template <class Work>
  void drive(const Work& work, const Options& options) const {
    // Read once, since another thread may change it.
    const int threads = concurrency(options.context);
    const Room room = room_for(path_, work);
    const auto run_in = [&](void* scratch) {
      Driver driver(path_, orders_, options, threads, room, static_cast<std::byte*>(scratch));
      add_all(driver, work);
      driver.flush();
    };
    if (options.workspace.size() >= room.bytes(threads)) {
      run_in(options.workspace.data());
    } else {
      run_in(KeptBuffer(room.bytes(threads)).data());
    }
  }

  [[nodiscard]] CpuTileMap tile_map(const MatrixSpec& spec) const {
    return {path_.floats->lanes, spec.format.bits};
  }

  const Path& path_;
  ScaledOrders orders_;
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
