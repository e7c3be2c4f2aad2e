#pragma once

// Device groups and experts, as problems for the driver.

#include "backend/cpu/driver.hpp"
#include "nybble/device_group.hpp"
#include "nybble/experts.hpp"

namespace nybble::cpu {

Room room_for(const Path& path, const DeviceGroup& group);
void add_all(Driver& driver, const DeviceGroup& group);

Room room_for(const Path& path, const ExpertProblem& problem);
void add_all(Driver& driver, const ExpertProblem& problem);

/// The product of one expert, `weights`, with `count` positions from `first` on.
Problem share_of(const ExpertProblem& problem, const PackedMatrix& weights, std::int64_t expert,
                 std::int64_t first, std::int64_t count);

/// A counting sort, which is stable.
void sort_slots(const Routing& routing, const ExpertOrder& order);

}  // namespace nybble::cpu
