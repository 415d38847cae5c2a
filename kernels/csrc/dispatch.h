#pragma once

#include <vector>

#include "kernels.h"

namespace mtp {

// The kernel sets that were compiled and that this CPU can run, fastest first.
std::vector<const Kernels*> usable_kernels();

}  // namespace mtp
