// The inner loops of the two token mixers: Gated DeltaNet and attention.
#pragma once

void convolve(const float* x, const float* weight, int64_t stride, int taps, float* out, int n) {
  for (int i = 0; i < n; i += kLanes) {
    Floats total{};
    for (int tap = 0; tap < taps; ++tap) {
      total = fma(widen_some(x + tap * stride + i, n - i), widen_some(weight + tap * stride + i, n - i), total);
    }
    store_some(out + i, silu(total), n - i);
  }
}

template <bool Writes, bool Reads>
MTP_INLINE void sweep_tile(const float* from, float* to, int keys, const Update* update, const float* key,
                           const float* query, float* recalled, float* queried) {
  constexpr int kVectors = kStateTile / kLanes;
  Floats delta[kVectors] = {}, by_key[kVectors] = {}, by_query[kVectors] = {};
  const float* written_key = Writes ? update->key : nullptr;
  const Floats decay = splat(Writes ? update->decay : 1);
  if (Writes)
    unroll<kVectors>([&](auto v) MTP_LAMBDA { delta[v.value] = load<Floats>(update->delta + v.value * kLanes); });
  for (int row = 0; row < keys; ++row, from += kStateTile, to += kStateTile) {
    unroll<kStateTile, 16>([&](auto at) MTP_LAMBDA { prefetch(from + at.value + kPrefetchBytes / 4); });
    const Floats written = splat(Writes ? written_key[row] : 0);
    const Floats k = splat(Reads ? key[row] : 0), q = splat(Reads ? query[row] : 0);
    unroll<kVectors>([&](auto v) MTP_LAMBDA {
      Floats state = load<Floats>(from + v.value * kLanes);
      if constexpr (Writes) {
        state = fma(written, delta[v.value], state * decay);
        store(to + v.value * kLanes, state);
      }
      if constexpr (Reads) {
        by_key[v.value] = fma(k, state, by_key[v.value]);
        by_query[v.value] = fma(q, state, by_query[v.value]);
      }
    });
  }
  if constexpr (Reads) {
    unroll<kVectors>([&](auto v) MTP_LAMBDA {
      store(recalled + v.value * kLanes, by_key[v.value]);
      store(queried + v.value * kLanes, by_query[v.value]);
    });
  }
}

void advance_tile(const float* from, float* to, int keys, const Update* update, const float* key, const float* query,
                  float* recalled, float* queried) {
  if (!key) return sweep_tile<true, false>(from, to, keys, update, key, query, recalled, queried);
  if (!update) return sweep_tile<false, true>(from, to, keys, update, key, query, recalled, queried);
  sweep_tile<true, true>(from, to, keys, update, key, query, recalled, queried);
}

// Vector V of the values that begin at `column`, in a row of floats, or of Q8_0's or Q4_0's blocks.
template <Encoding Type, int V>
MTP_INLINE Floats value_at(const uint8_t* row, int column) {
  if constexpr (Type <= Encoding::BF16) {
    return widen<Type>(row + (column + V * kLanes) * kWidth<Type>);
  } else {
    const uint8_t* block = row + column / kKvBlock * (Type == Encoding::Q8_0 ? 34 : 18);
    const int at = (kLanes == 16 ? 0 : column % kKvBlock) + V * kLanes;
    if constexpr (Type == Encoding::Q8_0) return load_int8(block + 2 + at) * read_f16(block);
    const Ints codes = (Ints)(load_bytes(block + 2 + V * kLanes % 16) >> at / 16 * 4 & 15);
    return __builtin_convertvector(codes - 8, Floats) * read_f16(block);
  }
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
      unroll<kVectors>([&](auto v) MTP_LAMBDA { value[v.value] = value_at<Type, decltype(v)::value>(p, column); });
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
  auto mix = [&](auto type) {
    for_each_batch<kLanes == 16 ? 8 : 4>(heads, [&](auto batch, int first) {
      mix_value_tiles<decltype(type)::value, decltype(batch)::value>(
          values, count, weights + first * weight_stride, weight_stride, out + first * out_stride, out_stride);
    });
  };
  if (values.encoding == Encoding::Q8_0) return mix(FloatType<Encoding::Q8_0>{});
  if (values.encoding == Encoding::Q4_0) return mix(FloatType<Encoding::Q4_0>{});
  with_float_type(values.encoding, mix);
}
