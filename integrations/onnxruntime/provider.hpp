#pragma once

#include <span>
#include <string>
#include <vector>

#include "nybble/packed_matrix.hpp"
#include "runtime.hpp"

namespace nybble::onnxruntime {

inline constexpr const char* kProviderName = "NybbleExecutionProvider";

/// Takes a session's MatMulNBits nodes. Each becomes a "fused" node of its own, since only those
/// may include the following Add.
class Provider : public OrtEp {
 public:
  Provider(Runtime ort, const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) const;
  void make_kernels(std::span<const OrtGraph*> graphs, OrtNodeComputeInfo** kernels);
  PackedMatrix keep_once(const PackedMatrix& weights);
  void warn(const std::string& message) const;

  Runtime ort_;
  const OrtLogger* logger_;
  int threads_;
  bool force_;
  std::vector<PackedMatrix> weights_;
};

}  // namespace nybble::onnxruntime
