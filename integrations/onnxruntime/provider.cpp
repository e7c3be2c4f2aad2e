#include "provider.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <memory>
#include <string_view>
#include <thread>

#include "kernel.hpp"
#include "layer.hpp"
#include "nybble/error.hpp"

namespace nybble::onnxruntime {
namespace {

/// The CPU paths whose speed has been measured. Elsewhere the runtime's own may be faster.
constexpr std::array<std::string_view, 5> kMeasuredPaths = {"avx2", "avxvnni", "avx512",
                                                            "avx512bf16", "amx"};
constexpr int kMaxThreads = 1024;

/// The runtime lends its threads only to a run, and we start none of our own.
class CallingThread final : public ThreadPool {
 public:
  [[nodiscard]] int concurrency() const override { return 1; }
  void run(int count, Task task, void* argument) override {
    for (int index = 0; index < count; ++index) task(argument, index);
  }
};

/// A provider option from 0, which is its default, to `largest`.
int read_option(Runtime ort, const OrtSessionOptions* options, const std::string& name,
                int largest) {
  const std::unique_ptr<OrtKeyValuePairs, decltype(ort->ReleaseKeyValuePairs)> entries(
      ort.get<OrtKeyValuePairs*>(&OrtApi::GetSessionOptionsConfigEntries, options),
      ort->ReleaseKeyValuePairs);
  const char* text =
      ort->GetKeyValue(entries.get(), ("ep.nybbleexecutionprovider." + name).c_str());
  if (text == nullptr) return 0;
  const char* end = text + std::strlen(text);
  int value = -1;
  if (std::from_chars(text, end, value).ptr != end || value < 0 || value > largest) {
    throw Error(ErrorKind::invalid_argument, "nybble's option '" + name + "' is '" + text +
                                                 "'; expected 0 to " + std::to_string(largest));
  }
  return value;
}

}  // namespace

Provider::Provider(Runtime ort, const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{},
      ort_(ort),
      logger_(logger),
      threads_(read_option(ort, options, "threads", kMaxThreads)),
      force_(read_option(ort, options, "force", 1) == 1) {
  // The runtime does not tell the size of its pool. Tasks beyond it find the work done.
  if (threads_ == 0) threads_ = static_cast<int>(std::thread::hardware_concurrency());

  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    const auto& provider = static_cast<const Provider&>(*self);
    return provider.ort_.status_of([&] { provider.claim_nodes(graph, claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode**, std::size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept {
    auto& provider = static_cast<Provider&>(*self);
    return provider.ort_.status_of([&] { provider.make_kernels({graphs, count}, kernels); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, std::size_t count) noexcept {
    for (OrtNodeComputeInfo* kernel : std::span(kernels, count))
      delete static_cast<Kernel*>(kernel);
  };
}

void Provider::claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) const {
  const std::vector<const OrtNode*> products = find_products(ort_, graph);
  if (products.empty()) return;
  const std::string path = device_info({}).path;
  if (!force_ && std::ranges::find(kMeasuredPaths, path) == kMeasuredPaths.end()) {
    return warn("nybble takes no nodes, as the speed of its '" + path +
                "' kernels is unmeasured. Set its option 'force' to 1 to use them.");
  }
  // This release would give the fused nodes of two graphs the same names, and then refuse the
  // model.
  if (ort_.release().starts_with("1.24.") && !weights_.empty()) {
    return warn("nybble takes the nodes of only one subgraph before ONNX Runtime 1.25.");
  }

  const OrtNodeFusionOptions fusion{.ort_version_supported = kApiVersion,
                                    .drop_constant_initializers = true};
  CallingThread pool;
  int declined = 0;
  std::string example;
  for (const OrtNode* product : products) {
    try {
      const Layer layer = read_layer(ort_, product, {.pool = &pool});
      ort_.check(ort_->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, layer.nodes.data(),
                                                                     layer.nodes.size(), &fusion));
    } catch (const Error& reason) {
      ++declined;
      example = ort_.get<const char*>(&OrtApi::Node_GetName, product);
      example.append("': ").append(reason.what());
    }
  }
  if (declined == 0) return;
  warn("nybble leaves " + std::to_string(declined) + " of " + std::to_string(products.size()) +
       " MatMulNBits nodes to the runtime, such as '" + example);
}

/// Each graph holds the nodes of one claim.
void Provider::make_kernels(std::span<const OrtGraph*> graphs, OrtNodeComputeInfo** kernels) {
  CallingThread pool;
  const Context context{.pool = &pool};
  std::vector<std::unique_ptr<Kernel>> made;
  for (const OrtGraph* graph : graphs) {
    const Layer layer = read_layer(ort_, find_products(ort_, graph).at(0), context);
    const PackedMatrix weights = keep_once(pack(layer.weights, {}, context));
    made.push_back(std::make_unique<Kernel>(ort_, layer, weights, threads_));
  }
  std::ranges::transform(made, kernels, &std::unique_ptr<Kernel>::release);
}

/// Layers often share weights, as the branches for prompts and for decoding of one model do. Values
/// are compared, since two subgraphs may use one name for different tensors.
PackedMatrix Provider::keep_once(const PackedMatrix& weights) {
  const auto equal = std::ranges::find_if(weights_, [&](const PackedMatrix& kept) {
    return kept.spec() == weights.spec() &&
           std::memcmp(kept.data(), weights.data(), weights.size()) == 0;
  });
  return equal != weights_.end() ? *equal : weights_.emplace_back(weights);
}

void Provider::warn(const std::string& message) const {
  ort_.check(ort_->Logger_LogMessage(logger_, ORT_LOGGING_LEVEL_WARNING, message.c_str(), ORT_FILE,
                                     __LINE__, kProviderName));
}

}  // namespace nybble::onnxruntime
