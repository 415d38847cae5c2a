// The inner loops of the two token mixers: Gated DeltaNet and attention.
#pragma once

void convolve(const float* const* x, const float* weight, int64_t stride, int taps, int64_t first, float* out, int n) {
  for (int i = 0; i < n; i += kLanes) {
    Floats total{};
    for (int tap = 0; tap < taps; ++tap) {
      total = fma(widen_some(x[tap] + first + i, n - i), widen_some(weight + tap * stride + first + i, n - i), total);
    }
    store_some(out + i, silu(total), n - i);
  }
}

// Each value of the state stays in a register while it takes every update.
template <int Updates, bool Reads>
void sweep_tile(const float* from, float* to, int keys, const Update* updates, const float* key, const float* query,
                float* recalled, float* queried, Lookahead ahead) {
  constexpr int kVectors = kStateTile / kLanes;
  Floats delta[Updates + 1][kVectors], decay[Updates + 1], by_key[kVectors] = {}, by_query[kVectors] = {};
  const float* written[Updates + 1];
  MTP_UNROLLED for (int u = 0; u < Updates; ++u) {
    written[u] = updates[u].key, decay[u] = splat(updates[u].decay);
    MTP_UNROLLED for (int v = 0; v < kVectors; ++v) delta[u][v] = load<Floats>(updates[u].delta + v * kLanes);
  }
  for (int row = 0; row < keys; ++row, from += kStateTile, to += kStateTile) {
    ahead.advance();
    Floats state[kVectors];
    MTP_UNROLLED for (int v = 0; v < kVectors; ++v) state[v] = load<Floats>(from + v * kLanes);
    MTP_UNROLLED for (int u = 0; u < Updates; ++u) {
      const Floats k = splat(written[u][row]);
      MTP_UNROLLED for (int v = 0; v < kVectors; ++v) state[v] = fma(k, delta[u][v], state[v] * decay[u]);
    }
    const Floats k = splat(Reads ? key[row] : 0), q = splat(Reads ? query[row] : 0);
    MTP_UNROLLED for (int v = 0; v < kVectors; ++v) {
      if (Updates) store(to + v * kLanes, state[v]);
      if (Reads) by_key[v] = fma(k, state[v], by_key[v]), by_query[v] = fma(q, state[v], by_query[v]);
    }
  }
  MTP_UNROLLED for (int v = 0; v < kVectors; ++v) {
    if (Reads) store(recalled + v * kLanes, by_key[v]), store(queried + v * kLanes, by_query[v]);
  }
}

void advance_tile(const float* from, float* to, int keys, const Update* updates, int count, const float* key,
                  const float* query, float* recalled, float* queried, Coming coming) {
  constexpr int kMost = kLanes == 16 ? 4 : 1;  // whose deltas fit the registers
  const Lookahead ahead = Lookahead::over(coming, keys);
  if (!count && key) return sweep_tile<0, true>(from, to, keys, updates, key, query, recalled, queried, ahead);
  for_each_batch<kMost>(count, [&](auto some, int first) {
    constexpr int kSome = decltype(some)::value;
    const auto sweep = key && first + kSome == count ? sweep_tile<kSome, true> : sweep_tile<kSome, false>;
    sweep(first ? to : from, to, keys, updates + first, key, query, recalled, queried, first ? Lookahead{} : ahead);
  });
}

template <Encoding Type, int Heads>
void mix_value_tiles(const Matrix& values, int count, const float* weights, int weight_stride, float* out,
                     int out_stride) {
  constexpr int kVectors = kLanes == 4 ? 4 : 2;
  const int64_t row_bytes = values.row_bytes, steps = values.columns / (kVectors * kLanes);
  const uint8_t* coming = values.data + count * row_bytes;  // the next call's rows
  const int64_t step = row_bytes / steps + 1;
  for (int column = 0; column < values.columns; column += kVectors * kLanes) {
    Floats totals[Heads][kVectors];
    unroll<Heads * kVectors>([&](auto pair) MTP_LAMBDA {
      constexpr int h = decltype(pair)::value / kVectors, v = decltype(pair)::value % kVectors;
      totals[h][v] = load<Floats>(out + h * out_stride + column + v * kLanes);
    });
    const uint8_t* p = values.data;
    for (int t = 0; t < count; ++t, p += row_bytes, coming += step) {
      Floats value[kVectors];
      prefetch(coming);
      unroll<kVectors>(
          [&](auto v) MTP_LAMBDA { value[v.value] = widen<Type>(p + (column + v.value * kLanes) * kWidth<Type>); });
      unroll<Heads * kVectors>([&](auto pair) MTP_LAMBDA {
        constexpr int h = decltype(pair)::value / kVectors, v = decltype(pair)::value % kVectors;
        totals[h][v] = fma(splat(weights[h * weight_stride + t]), value[v], totals[h][v]);
      });
    }
    unroll<Heads * kVectors>([&](auto pair) MTP_LAMBDA {
      constexpr int h = decltype(pair)::value / kVectors, v = decltype(pair)::value % kVectors;
      store(out + h * out_stride + column + v * kLanes, totals[h][v]);
    });
  }
}

void mix_values(const Matrix& values, int count, const float* weights, int weight_stride, float* out, int out_stride,
                int heads) {
  with_float_type(values.encoding, [&](auto type) {
    for_each_batch<kLanes == 16 ? 8 : 4>(heads, [&](auto batch, int first) {
      mix_value_tiles<decltype(type)::value, decltype(batch)::value>(
          values, count, weights + first * weight_stride, weight_stride, out + first * out_stride, out_stride);
    });
  });
}
