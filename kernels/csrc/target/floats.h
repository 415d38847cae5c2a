// Loading, storing and rounding the three float types, and the exponential.
#pragma once

template <Encoding Type>
constexpr int kWidth = Type == Encoding::F32 ? 4 : 2;

template <Encoding Type>
struct FloatType {
  static constexpr Encoding value = Type;
};

template <class Body>
MTP_INLINE void with_float_type(Encoding type, Body&& body) {
  if (type == Encoding::BF16) return body(FloatType<Encoding::BF16>{});
  if (type == Encoding::F16) return body(FloatType<Encoding::F16>{});
  body(FloatType<Encoding::F32>{});
}

template <Encoding Type>
MTP_INLINE Floats widen(const void* p) {
  if constexpr (Type == Encoding::BF16) return (Floats)(load_shorts(p) << 16);
  if constexpr (Type == Encoding::F16) return load_f16(p);
  return load<Floats>(p);
}

// As widen, but with only `left` numbers left to read: the other lanes are zero.
template <Encoding Type = Encoding::F32>
MTP_INLINE Floats widen_some(const void* p, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return widen<Type>(p);
  const Bytes some = load_first(p, int(left) * kWidth<Type>);
  return widen<Type>(&some);
}

MTP_INLINE void store_some(float* p, Floats x, int64_t left) {
  if (__builtin_expect(left >= kLanes, 1)) return store(p, x);
  __builtin_memcpy(p, &x, left * sizeof(float));
}

MTP_INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask)); }

MTP_INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

template <int Step = kLanes / 2>
MTP_INLINE float largest(Floats x) {
  Floats other{};
  unroll<kLanes>([&](auto i) MTP_LAMBDA { other[i.value] = x[i.value ^ Step]; });
  if constexpr (Step == 1)
    return larger(x, other)[0];
  else
    return largest<Step / 2>(larger(x, other));
}

// To nearest, ties to even. FP16 overflows to infinity, as it does on a GPU.
template <Encoding Type>
MTP_INLINE Floats rounded(Floats x) {
  if constexpr (Type == Encoding::BF16) {
    const Words bits = (Words)x;
    const Words nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return choose(x == x, (Floats)nearest, splat(__builtin_nanf("")));
  } else if constexpr (Type == Encoding::F16) {
    uint16_t halves[kLanes];
    store_f16(halves, x);
    return load_f16(halves);
  }
  return x;
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Within 2e-7 of e^x. NaN stays NaN; below e^-80 it is zero, which keeps slow subnormals away.
MTP_INLINE Floats exponential(Floats x) {
  const Floats capped = choose(x > 88.0f, splat(88.0f), x);
  const Floats shifted = fma(capped, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), capped));
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  unroll<7>([&](auto i) MTP_LAMBDA { series = fma(series, rest, splat(kTerms[i.value])); });
  return choose(x < -80.0f, Floats{}, series * (Floats)(((Words)shifted + 127) << 23));
}

MTP_INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }
