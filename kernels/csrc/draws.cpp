#include "draws.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <vector>

namespace mtp {
namespace {

constexpr uint32_t kShift = 19, kBuckets = (0x3f800000 >> kShift) + 1;  // 16 for each power of two, up to 1

uint32_t bucket_of(float weight) { return std::min(std::bit_cast<uint32_t>(weight) >> kShift, kBuckets - 1); }

uint32_t scrambled(uint32_t bits) {  // from MurmurHash3's finalizer
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  return (bits ^ bits >> 13) * 0xC2B2AE35;
}

}  // namespace

void hashed_uniforms(const int32_t* ids, size_t count, uint32_t first_key, uint32_t second_key, float* out) {
  for (size_t i = 0; i < count; ++i)
    out[i] = (float(scrambled(scrambled(ids[i] ^ first_key) ^ second_key)) + 0.5f) * 0x1.fffffep-33f;
}

// Sorts only the bucket in which the share is reached.
float nucleus_floor(const float* weights, size_t count, double share) {
  std::vector<double> masses(kBuckets);
  for (size_t i = 0; i < count; ++i) masses[bucket_of(weights[i])] += weights[i];
  double missing = share * std::accumulate(masses.begin(), masses.end(), 0.0);
  uint32_t bucket = kBuckets - 1;
  while (bucket > 0 && !(masses[bucket] > 0 && masses[bucket] >= missing)) missing -= masses[bucket--];

  std::vector<float> members;
  std::copy_if(weights, weights + count, std::back_inserter(members),
               [&](float weight) { return bucket_of(weight) == bucket && weight >= 0; });
  std::sort(members.begin(), members.end(), std::greater<>());
  for (const float weight : members) {
    if ((missing -= weight) <= 0) return weight;
  }
  return members.empty() ? 0 : members.back();
}

}  // namespace mtp
