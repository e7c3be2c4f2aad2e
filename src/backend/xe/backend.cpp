#include <algorithm>

#include "backend/xe/buffers.hpp"
#include "backend/xe/devices.hpp"
#include "backend/xe/product.hpp"
#include "backend/xe/steps.hpp"
#include "backend/xe/tile_map.hpp"
#include "backend/xe/xe.hpp"
#include "layout/packing.hpp"

namespace nybble::xe {
namespace {

TileOrder order_of(const Format& format) { return TileOrder(StreamMap{format.bits}); }

/// The caller's workspace, or else memory for the length of the call.
class Workspace {
 public:
  Workspace(const Queue& queue, const Options& options, std::size_t size)
      : borrowed_(options.workspace.empty() && size != 0 ? queue.borrow(size) : nullptr),
        data_(borrowed_ ? static_cast<std::byte*>(borrowed_.get()) : options.workspace.data()) {}

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::shared_ptr<void> borrowed_;
  std::byte* data_;
};

class XeBackend final : public Backend {
 public:
  explicit XeBackend(int index) : index_(index), own_queue_(open_queue(index)) {}

  [[nodiscard]] DeviceInfo info() const override {
    const Session& session = queue_of({}).session();
    const auto get = opencl().clGetDeviceInfo;
    return {{DeviceKind::xe, index_},
            query_all<std::string>(get, session.device(), CL_DEVICE_NAME) +
                (session.is_gpu() ? "" : ", as a model"),
            std::string(name_of(session.architecture())),
            static_cast<int>(query<cl_uint>(get, session.device(), CL_DEVICE_MAX_COMPUTE_UNITS))};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t size) const override {
    return allocate_for(size, {});
  }
  [[nodiscard]] std::shared_ptr<void> allocate_for(std::size_t size,
                                                   const Context& context) const override {
    return queue_of(context).allocate(size);
  }
  [[nodiscard]] std::shared_ptr<void> borrow(std::size_t size,
                                             const Context& context) const override {
    return queue_of(context).borrow(size);
  }
  void copy(void* to, const void* from, std::size_t size, const Context& context) const override {
    queue_of(context).copy(to, from, size);
  }
  void synchronize(const Context& context) const override { queue_of(context).finish(); }

  [[nodiscard]] std::size_t packed_size(const MatrixSpec& spec) const override {
    return PackedLayout(spec, kTile).size + WEIGHTS_SLACK;
  }

  /// Also builds the programs that the weight may need, so that no product waits for a compiler.
  void pack(const QuantizedMatrix& matrix, std::span<std::byte> memory,
            const Context& context) const override {
    const Queue queue = queue_of(context);
    queue.session().require_memory(memory.data());
    const Buffer image(Device{}, memory.size());
    const std::span bytes(static_cast<std::byte*>(image.data()), image.size());
    pack_matrix(matrix, order_of(matrix.format()), bytes.first(bytes.size() - WEIGHTS_SLACK),
                context);
    std::ranges::fill(bytes.last(WEIGHTS_SLACK), std::byte{});
    queue.copy(memory.data(), bytes.data(), bytes.size());

    Session& session = queue.session();
    session.prepare(kSteps);
    session.prepare(kPlain);
    if (!has_tuned_kernels()) return;
    for (const Program& program :
         tuned_programs(engine_of(session.architecture()), matrix.spec())) {
      session.prepare(program);
    }
  }

  [[nodiscard]] QuantizedMatrix unpack(const PackedMatrix& matrix,
                                       const Context& context) const override {
    const Queue queue = queue_of(context);
    queue.session().require_memory(matrix.data());
    const Buffer image(Device{}, matrix.size());
    queue.copy(image.data(), matrix.data(), image.size());
    return unpack_matrix(matrix.spec(), order_of(matrix.spec().format),
                         {static_cast<std::byte*>(image.data()), image.size()}, context);
  }

  [[nodiscard]] std::vector<std::string> kernel_names(std::span<const Problem> problems,
                                                      const Options& options) const override {
    const Architecture architecture = architecture_for(options);
    std::vector<std::string> names;
    for (const Problem& problem : problems) {
      if (problem.m() != 0)
        names.push_back(full_name(architecture, Product(problem, architecture, options)));
    }
    return names;
  }
  /// The members of a group run one after another, in the same memory.
  [[nodiscard]] std::size_t workspace_size(std::span<const Problem> problems,
                                           const Options& options) const override {
    const Architecture architecture = architecture_for(options);
    std::size_t size = 0;
    for (const Problem& problem : problems) {
      size = std::max(size, Product(problem, architecture, options).workspace_size());
    }
    return size;
  }
  void matmul(std::span<const Problem> problems, const Options& options) const override {
    const Queue queue = queue_of(options.context);
    for (const Problem& problem : problems) {
      if (problem.m() != 0)
        run(queue, Product(problem, queue.session().architecture(), options), options);
    }
  }

  [[nodiscard]] std::string kernel_name(const DeviceGroup& group,
                                        const Options& options) const override {
    return full_name(architecture_for(options), Product(group));
  }
  [[nodiscard]] std::size_t workspace_size(const DeviceGroup& group,
                                           const Options& /*options*/) const override {
    return Product(group).workspace_size();
  }
  void matmul(const DeviceGroup& group, const Options& options) const override {
    const Queue queue = queue_of(options.context);
    const Product product(group);
    const Workspace workspace(queue, options, product.workspace_size());
    for (std::int64_t i = 0; i < group.count; ++i)
      product.run(queue, workspace.data(), group.members + i);
  }

  [[nodiscard]] std::string kernel_name(const ExpertProblem& problem,
                                        const Options& options) const override {
    return full_name(architecture_for(options), Product(problem));
  }
  [[nodiscard]] std::size_t workspace_size(const ExpertProblem& problem,
                                           const Options& /*options*/) const override {
    return Product(problem).workspace_size();
  }
  void matmul(const ExpertProblem& problem, const Options& options) const override {
    run(queue_of(options.context), Product(problem), options);
  }

  void sort_by_expert(const Routing& routing, const ExpertOrder& order,
                      const Context& context) const override {
    xe::sort_by_expert(queue_of(context), routing, order);
  }
  void combine_experts(MatrixView outputs, const ExpertOrder& order, MatrixView weights,
                       MutableMatrixView y, const Context& context) const override {
    xe::combine_experts(queue_of(context), outputs, order, weights, y);
  }
  void quantize_into(MatrixView from, const MutableScaledView& to, ScaleRule rule,
                     const Context& context) const override {
    quantize(queue_of(context), from, to, rule);
  }
  void find_global_scale(MatrixView matrix, const Format& format, float* to,
                         const Context& context) const override {
    xe::find_global_scale(queue_of(context), matrix, format, to);
  }

 private:
  [[nodiscard]] Queue queue_of(const Context& context) const {
    return Queue(context.stream != nullptr ? static_cast<cl_command_queue>(context.stream)
                                           : own_queue_.get());
  }
  /// That of the queue's device, which is where the kernels will run.
  [[nodiscard]] Architecture architecture_for(const Options& options) const {
    return queue_of(options.context).session().architecture();
  }

  static std::string full_name(Architecture architecture, const Product& product) {
    return concat("xe/", name_of(architecture), '/', product.program().name());
  }

  static void run(const Queue& queue, const Product& product, const Options& options) {
    const Workspace workspace(queue, options,
                              product.uses_workspace() ? product.workspace_size() : 0);
    product.run(queue, workspace.data());
  }

  int index_;
  Shared<cl_command_queue> own_queue_;
};

}  // namespace

const Backend& backend(int index) {
  static std::mutex mutex;
  static auto* const backends = new std::map<int, XeBackend>;  // As sessions, never destroyed.
  const std::scoped_lock lock(mutex);
  try {
    return backends->try_emplace(index, index).first->second;
  } catch (const Error& error) {
    fail(error.kind(), "no device xe:", index, ": ", error.what());
  }
}

std::pair<std::shared_ptr<void>, std::size_t> share_buffer(void* memory) {
  require(memory != nullptr, "the OpenCL buffer is null");
  auto* const buffer = static_cast<cl_mem>(memory);
  const auto size = query<std::size_t>(opencl().clGetMemObjectInfo, buffer, CL_MEM_SIZE);
  return {give_address(buffer), size};
}

}  // namespace nybble::xe
