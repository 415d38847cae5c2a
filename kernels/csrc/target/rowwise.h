// Kernels over one row of floats.
#pragma once

void round_row(Encoding type, float* x, int64_t n) {
  if (type == Encoding::F32) return;
  with_float_type(type, [&](auto to) {
    for (int64_t i = 0; i < n; i += kLanes)
      store_some(x + i, rounded<decltype(to)::value>(widen_some(x + i, n - i)), n - i);
  });
}

void narrow(Encoding type, const float* x, void* out, int n) {
  if (type == Encoding::F32) return void(__builtin_memcpy(out, x, n * sizeof(float)));
  typedef uint16_t Halves __attribute__((vector_size(kBytes / 2)));
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = widen_some(x + i, n - i);
    Halves halves;
    if (type == Encoding::F16)
      store_f16(&halves, value);
    else
      halves = __builtin_convertvector((Words)rounded<Encoding::BF16>(value) >> 16, Halves);
    if (n - i >= kLanes)
      store(static_cast<uint16_t*>(out) + i, halves);
    else
      __builtin_memcpy(static_cast<uint16_t*>(out) + i, &halves, 2 * (n - i));
  }
}

float dot_floats(const float* x, const float* y, int n) {
  Floats totals[4] = {};  // independent sums, as one would wait on each addition
  int i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    unroll<4>([&](auto v) MTP_LAMBDA {
      if (v.value * kLanes % 16 == 0) prefetch_if_long(x + i + v.value * kLanes, n);
      totals[v.value] =
          fma(load<Floats>(x + i + v.value * kLanes), load<Floats>(y + i + v.value * kLanes), totals[v.value]);
    });
  }
  for (; i < n; i += kLanes) totals[0] = fma(widen_some(x + i, n - i), widen_some(y + i, n - i), totals[0]);
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

void normalize(const float* x, const float* gamma, float weight, float eps, float* out, int n) {
  const float scale = 1 / __builtin_sqrtf(dot_floats(x, x, n) * weight + eps);
  for (int i = 0; i < n; i += kLanes) {
    const Floats unit = widen_some(x + i, n - i) * scale;
    store_some(out + i, gamma ? unit * widen_some(gamma + i, n - i) : unit, n - i);
  }
}

void layer_norm(const float* x, const float* gamma, const float* beta, float eps, float* out, int n) {
  Floats total{};
  for (int i = 0; i < n; i += kLanes) total += widen_some(x + i, n - i);
  const float mean = sum(total) / float(n);
  for (int i = 0; i < n; i += kLanes) store_some(out + i, widen_some(x + i, n - i) - mean, n - i);
  const float scale = 1 / __builtin_sqrtf(dot_floats(out, out, n) / float(n) + eps);
  for (int i = 0; i < n; i += kLanes) {
    const Floats unit = widen_some(out + i, n - i) * scale;
    store_some(out + i, fma(unit, widen_some(gamma + i, n - i), widen_some(beta + i, n - i)), n - i);
  }
}

// (1 + tanh(u)) / 2 is sigmoid(2u). Far below zero it gives zero, which keeps slow subnormals away.
MTP_INLINE Floats tanh_gelu(Floats x) {
  const Floats exponent = x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f));
  return choose(exponent > 60.0f, Floats{}, x) / (1.0f + exponential(exponent));
}

// The normal distribution's tail is by Abramowitz and Stegun's 7.1.26, which is within 1e-7.
MTP_INLINE Floats exact_gelu(Floats x) {
  const Floats t = 1.0f / fma(larger(x, -x), splat(0.231641888f), splat(1.0f));
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  unroll<4>([&](auto i) MTP_LAMBDA { series = fma(series, t, splat(kTerms[i.value])); });
  const Floats tail = series * t * 0.5f * exponential(x * x * -0.5f);
  return x * choose(x < 0.0f, tail, 1.0f - tail);
}

void gelu(const float* x, bool exact, float* out, int n) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats some = widen_some(x + i, n - i);
    store_some(out + i, exact ? exact_gelu(some) : tanh_gelu(some), n - i);
  }
}

void gelu_gate(const float* gate, float* x, int n) {
  for (int i = 0; i < n; i += kLanes) {
    prefetch_if_long(x + i, n), prefetch_if_long(gate + i, n);
    store_some(x + i, widen_some(x + i, n - i) * tanh_gelu(widen_some(gate + i, n - i)), n - i);
  }
}

void silu_gate(const float* gate, float* x, int n) {
  for (int i = 0; i < n; i += kLanes) {
    prefetch_if_long(x + i, n), prefetch_if_long(gate + i, n);
    store_some(x + i, widen_some(x + i, n - i) * silu(widen_some(gate + i, n - i)), n - i);
  }
}

void sigmoid_gate(const float* gate, float* x, int n) {
  for (int i = 0; i < n; i += kLanes) {
    store_some(x + i, widen_some(x + i, n - i) / (1.0f + exponential(-widen_some(gate + i, n - i))), n - i);
  }
}

void blend(float keep, float* x, float add, const float* y, int n) {
  for (int i = 0; i < n; i += kLanes) {
    prefetch_if_long(x + i, n), prefetch_if_long(y + i, n);
    store_some(x + i, fma(widen_some(y + i, n - i), splat(add), widen_some(x + i, n - i) * keep), n - i);
  }
}

// As widen_some, but the missing lanes are minus infinity.
MTP_INLINE Floats load_scores(const float* x, int left) {
  if (left >= kLanes) return load<Floats>(x);
  const Ints lane = constant<Ints, int32_t>([](int i) { return i; });
  return choose(lane < left, widen_some(x, left), splat(-__builtin_inff()));
}

float exponentiate(float* x, int n, float* top) {
  Floats tops = splat(-__builtin_inff()), total{};
  for (int i = 0; i < n; i += kLanes) tops = larger(load_scores(x + i, n - i), tops);
  *top = largest(tops);
  for (int i = 0; i < n; i += kLanes) {
    const Floats weight = exponential(load_scores(x + i, n - i) - *top);
    store_some(x + i, weight, n - i);
    total += weight;
  }
  return sum(total);
}

int argmax(const float* x, int n) {
  Floats tops = splat(-__builtin_inff()), poison{};
  Ints found{};
  for (int i = 0; i < n; i += kLanes) {
    const Floats scores = load_scores(x + i, n - i), present = widen_some(x + i, n - i);
    const Ints better = scores > tops;
    found = (better & i) | (found & ~better);
    tops = choose(better, scores, tops);
    poison += present - present;
  }
  if (sum(poison) != 0) return -1;
  const float top = largest(tops);
  int first = n;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (tops[lane] == top && found[lane] + lane < first) first = found[lane] + lane;
  }
  return first;
}

uint64_t read_all(const uint8_t* data, size_t bytes) {
  Longs total{};
  constexpr int kTurn = 256;  // the fastest ways that were found
  const int places = kFetchesFar ? kStreams : 2 * kStreams;
  const size_t share = bytes / (places * kTurn) * kTurn;
  for (size_t at = 0; at < share; at += kTurn) {
    for (const uint8_t* p = data + at; p < data + places * share; p += share) {
      if (!likes_turns()) prefetch_streams<1, kTurn>(p + stream_ahead(), 0);
      unroll<kTurn, kBytes>([&](auto i) MTP_LAMBDA { total ^= load<Longs>(p + i.value); });
    }
  }
  uint64_t folded = 0;
  for (int i = 0; i < kBytes / 8; ++i) folded ^= total[i];
  return folded;
}
