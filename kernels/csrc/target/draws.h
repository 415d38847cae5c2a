// The steps of sampling that take NumPy many passes over a vocabulary. mtp_kernels/draws.py defines them.
#pragma once

void softmax_weights(const float* logits, int n, float scale, float* out) {
  Floats tops = splat(-__builtin_inff());
  for (int i = 0; i < n; i += kLanes) tops = larger(load_scores(logits + i, n - i), tops);
  const float top = largest(tops);
  for (int i = 0; i < n; i += kLanes)
    store_some(out + i, exponential(larger((widen_some(logits + i, n - i) - top) * scale, splat(-60))), n - i);
}

void hashed_uniforms(const int32_t* ids, int n, uint32_t first_key, uint32_t second_key, float* out) {
  auto scrambled = [](Words bits) MTP_LAMBDA {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    return (bits ^ bits >> 13) * 0xC2B2AE35;
  };
  for (int i = 0; i < n; i += kLanes) {
    const Words bits = scrambled(scrambled((Words)widen_some(ids + i, n - i) ^ first_key) ^ second_key);
    store_some(out + i, (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1.fffffep-33f, n - i);
  }
}

// Of the weights that are at least `least`. Short sums in floats are added up in doubles.
double mass_from(const float* weights, int n, float least) {
  auto kept = [&](Floats x) MTP_LAMBDA { return (Floats)((Ints)x & (x >= least)); };
  double total = 0;
  int i = 0;
  for (; i + 32 * kLanes <= n; i += 32 * kLanes) {
    Floats some[4] = {};
    unroll<32>([&](auto v) MTP_LAMBDA { some[v.value % 4] += kept(load<Floats>(weights + i + v.value * kLanes)); });
    total += sum((some[0] + some[1]) + (some[2] + some[3]));
  }
  for (; i < n; i += kLanes) total += sum(kept(widen_some(weights + i, n - i)));
  return total;
}

// Copies the weights from `least` up to but not including `limit`. Returns how many, or -1 if over `room`.
int gather_between(const float* weights, int n, float least, float limit, float* out, int room) {
  int count = 0;
  for (int i = 0; i < n; i += kLanes) {
    const Floats x = widen_some(weights + i, n - i);
    if (largest((Floats)((Ints)x & (x >= least) & (x < limit))) == 0) continue;
    if (count + kLanes > room) return -1;
    for (int lane = 0; lane < kLanes; ++lane) {
      out[count] = x[lane];
      count += (x[lane] >= least) & (x[lane] < limit);
    }
  }
  return count;
}

// Bisects the bits of the floats from 0 to 1, which are in their order. Once few weights lie between the bounds, it
// reads only those.
float nucleus_floor(const float* weights, int n, double share) {
  constexpr int kFew = 2048;
  const double total = mass_from(weights, n, 0), wanted = share * total;
  const float negligible = 0.5 * (total - wanted) / n;  // all smaller weights together hold less than the rest
  uint32_t low = load<uint32_t>(&negligible), high = 0x3f800001;
  double from_low = total, from_high = 0, left_above = 0;
  float few[2 * kFew];
  for (bool gathered = false; high - low > 1;) {
    const float least = load<float>(&low);
    if (!gathered && from_low - from_high < kFew * least) {
      gathered = true;
      const int count = gather_between(weights, n, least, load<float>(&high), few, 2 * kFew);
      if (count >= 0) weights = few, n = count, left_above = from_high;
    }
    const uint32_t middle = low + (high - low) / 2;
    const double mass = left_above + mass_from(weights, n, load<float>(&middle));
    (mass >= wanted ? low : high) = middle;
    (mass >= wanted ? from_low : from_high) = mass;
  }
  return load<float>(&low);
}
