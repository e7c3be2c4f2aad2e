// The library's two entry points, and the factory that they make and free.

#include <memory>
#include <span>

#include "provider.hpp"
#include "runtime.hpp"

#ifdef _WIN32
#define NYBBLE_ENTRY_POINT extern "C" __declspec(dllexport)
#else
#define NYBBLE_ENTRY_POINT extern "C" __attribute__((visibility("default")))
#endif

namespace nybble::onnxruntime {
namespace {

/// Offers the provider on the CPU. It works in the runtime's own memory, so it brings no
/// allocator, copy or stream.
class Factory : public OrtEpFactory {
 public:
  explicit Factory(Runtime ort) : OrtEpFactory{}, ort_(ort) {
    ort_version_supported = kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "nybble"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return NYBBLE_VERSION; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = nullptr;
      return nullptr;
    };
    GetSupportedDevices = offer_cpu;
    CreateEp = make_provider;
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
  }

 private:
  static OrtStatus* offer_cpu(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                              std::size_t count, OrtEpDevice** offers, std::size_t /*room*/,
                              std::size_t* offered) noexcept {
    const Runtime ort = static_cast<Factory*>(self)->ort_;
    *offered = 0;
    for (const OrtHardwareDevice* device : std::span(devices, count)) {
      if (ort->HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU) continue;
      *offered = 1;
      return ort->GetEpApi()->CreateEpDevice(self, device, nullptr, nullptr, offers);
    }
    return nullptr;
  }

  static OrtStatus* make_provider(OrtEpFactory* self, const OrtHardwareDevice* const* /*devices*/,
                                  const OrtKeyValuePairs* const* /*metadata*/,
                                  std::size_t /*count*/, const OrtSessionOptions* options,
                                  const OrtLogger* logger, OrtEp** provider) noexcept {
    const Runtime ort = static_cast<Factory*>(self)->ort_;
    return ort.status_of(
        [&] { *provider = std::make_unique<Provider>(ort, options, logger).release(); });
  }

  Runtime ort_;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the runtime looks for these names.

NYBBLE_ENTRY_POINT OrtStatus* CreateEpFactories(const char* /*registered_name*/,
                                                const OrtApiBase* base, const OrtLogger* /*logger*/,
                                                OrtEpFactory** factories, std::size_t /*room*/,
                                                std::size_t* made) noexcept {
  // Every runtime has the first version of the API, in which to report that it lacks ours.
  return Runtime(*base, 1).status_of([&] {
    factories[0] = std::make_unique<Factory>(Runtime(*base, kApiVersion)).release();
    *made = 1;
  });
}

NYBBLE_ENTRY_POINT OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) noexcept {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

// NOLINTEND(readability-identifier-naming)

}  // namespace nybble::onnxruntime
