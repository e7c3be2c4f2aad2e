#include "nybble/tuning.hpp"

#include "api/backends.hpp"
#include "support/fail.hpp"

namespace nybble {
namespace {

const Tuner& tuner_for(Device device) {
  const Tuner* tuner = backend_for(device).tuner();
  if (tuner == nullptr) {
    fail(ErrorKind::unsupported, "there is nothing to tune on ", device.name(),
         "; expected a CUDA GPU");
  }
  return *tuner;
}

}  // namespace

std::vector<TuningResult> tune(Device device, const TuningRequest& request) {
  request.b.validate();
  require(!request.rows.empty(), "the request has no rows; expected at least one M");
  for (const std::int64_t m : request.rows)
    require(m >= 1 && m <= kMaxDimension, "M is ", m, "; expected 1 to ", kMaxDimension);
  return tuner_for(device).tune(request);
}

std::filesystem::path tuning_cache(Device device) { return tuner_for(device).cache(); }

}  // namespace nybble
