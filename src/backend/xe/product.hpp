#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/xe/arguments.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"

namespace nybble::xe {

/// Any kind of product, as up to three kernels: one stages A, one multiplies, and one rounds a
/// scaled D. What passes between them is the workspace.
class Product {
 public:
  Product(const Problem& problem, Architecture architecture, const Options& options);
  explicit Product(const ExpertProblem& problem);
  /// The largest member that a group may have.
  explicit Product(const DeviceGroup& group);

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] std::size_t workspace_size() const;
  /// False if A can be read where it is, and D written.
  [[nodiscard]] bool uses_workspace() const;

  /// A group's product takes one `member` at a time.
  void run(const Queue& queue, std::byte* workspace, const GroupMember* member = nullptr) const;

 private:
  [[nodiscard]] std::int64_t padded_tokens() const;
  [[nodiscard]] std::int64_t staged_bytes() const;
  [[nodiscard]] MutableMatrixView float_d(std::byte* workspace) const;
  [[nodiscard]] bool reads_a_in_place() const;
  [[nodiscard]] WeightArguments weights() const;
  void stage(const Queue& queue, std::byte* staged, const MemberArguments& member) const;

  Problem problem_;  ///< Its packed B is `packed_`, and has `layout_`.
  const std::byte* packed_ = nullptr;
  PackedLayout layout_;
  std::int64_t tokens_;
  Program program_ = kPlain;

  // Of an `ExpertProblem`.
  const std::int32_t* offsets_ = nullptr;
  const std::int32_t* gathered_slots_ = nullptr;
  int top_k_ = 1;
  device::Experts experts_{};
};

}  // namespace nybble::xe
