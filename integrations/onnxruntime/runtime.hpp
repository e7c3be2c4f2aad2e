#pragma once

#include <onnxruntime_c_api.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::onnxruntime {

/// ONNX Runtime 1.24's. Newer headers then still give a plugin that loads there.
inline constexpr std::uint32_t kApiVersion = 24;
static_assert(ORT_API_VERSION >= kApiVersion, "the headers must be those of 1.24 or later");

/// A tensor that the runtime owns.
struct Tensor {
  const void* data = nullptr;
  ONNXTensorElementDataType type{};
  std::span<const std::int64_t> shape;
};

/// The functions of the runtime that loaded us, with failures as exceptions.
///
/// The runtime's own C++ wrappers keep these in a global, but one process may hold two runtimes:
/// in Python, onnxruntime and onnxruntime-genai each load their own.
class Runtime {
 public:
  Runtime(const OrtApiBase& base, std::uint32_t api_version)
      : api_(base.GetApi(api_version)), release_(base.GetVersionString()) {
    if (api_ != nullptr) return;
    throw std::runtime_error("ONNX Runtime is " + std::string(release_) + "; nybble needs 1." +
                             std::to_string(api_version) + " or later");
  }

  const OrtApi* operator->() const { return api_; }
  /// Such as "1.24.2".
  [[nodiscard]] std::string_view release() const { return release_; }

  void check(OrtStatus* status) const {
    if (status == nullptr) return;
    const std::unique_ptr<OrtStatus, decltype(api_->ReleaseStatus)> owner(status,
                                                                          api_->ReleaseStatus);
    throw std::runtime_error(api_->GetErrorMessage(status));
  }

  /// Calls a function whose last parameter receives its result.
  template <class Result, class Function, class... Arguments>
  [[nodiscard]] Result get(Function OrtApi::* function, Arguments... arguments) const {
    Result result{};
    check((api_->*function)(arguments..., &result));
    return result;
  }

  /// Calls a pair of functions that count the parts of `owner` and list them.
  template <class Part, class Count, class List, class Owner>
  [[nodiscard]] std::vector<const Part*> list(Count OrtApi::* count, List OrtApi::* function,
                                              const Owner* owner) const {
    std::vector<const Part*> parts(get<std::size_t>(count, owner));
    check((api_->*function)(owner, parts.data(), parts.size()));
    return parts;
  }

  [[nodiscard]] Tensor tensor(const OrtValue* value) const {
    ONNXTensorElementDataType type{};
    const std::int64_t* shape = nullptr;
    std::size_t rank = 0;
    check(api_->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    return {get<const void*>(&OrtApi::GetTensorData, value), type, {shape, rank}};
  }

  /// Runs `body` for a caller that takes a status in place of an exception.
  template <class Body>
  [[nodiscard]] OrtStatus* status_of(const Body& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (const std::exception& error) {
      return api_->CreateStatus(ORT_EP_FAIL, error.what());
    }
  }

 private:
  const OrtApi* api_;
  const char* release_;
};

}  // namespace nybble::onnxruntime
