// The two steps of sampling that take NumPy many passes over a vocabulary.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mtp {

// For each id, a number in (0, 1) that depends on the id and the keys alone.
void hashed_uniforms(const int32_t* ids, size_t count, uint32_t first_key, uint32_t second_key, float* out);

// The largest weight such that those at least as large hold `share` of the total. Weights are from 0 to 1.
float nucleus_floor(const float* weights, size_t count, double share);

}  // namespace mtp
