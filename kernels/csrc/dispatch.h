#pragma once

#include <vector>

#include "kernels.h"

namespace mtp {

// The kernel sets that were compiled and that this CPU can run, fastest first.
std::vector<const Kernels*> usable_kernels();

// Whether a target's multiply_bf16 gives what its multiply_floats does. AMX is offered only if so.
bool bf16_products_agree(const Kernels& kernels);

}  // namespace mtp
