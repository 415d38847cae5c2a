// Products with float32 activations.
#pragma once

template <Encoding Type>
struct FloatStep {
  static constexpr int kColumns = kLanes, kWeightWidth = kWidth<Type>, kInputWidth = 4;
  static MTP_INLINE Floats weights(const uint8_t* p, int left) { return widen_some<Type>(p, left); }
  static MTP_INLINE Floats inputs(const uint8_t* p, int left) { return widen_some(p, left); }
  static MTP_INLINE Floats add(Floats total, Floats weights, Floats inputs) { return fma(weights, inputs, total); }
};

void decode_row(const Matrix& w, int64_t row, float* out) {
  if (w.encoding > Encoding::BF16) {
    return with_format(w.encoding, [&](auto format) { decode_packed_row<decltype(format)>(w, row, out); });
  }
  with_float_type(w.encoding, [&](auto type) {
    constexpr Encoding kType = decltype(type)::value;
    const uint8_t* p = w.data + row * w.row_bytes;
    for (int i = 0; i < w.columns; i += kLanes) {
      store_some(out + i, widen_some<kType>(p + i * kWidth<kType>, w.columns - i), w.columns - i);
    }
  });
}

// The exact path for packed weights: decodes a few rows at a time, then multiplies them as floats.
__attribute__((noinline)) void multiply_decoded(const Matrix& w, int64_t begin, int64_t end, const void* const* x,
                                                float* const* out, int count) {
  alignas(64) float decoded[kMaxPackedColumns];
  const int fit = kMaxPackedColumns / w.columns < 4 ? 1 : 4;
  for (int64_t row = begin; row < end; row += fit) {
    const int rows = end - row < fit ? int(end - row) : fit;
    for (int r = 0; r < rows; ++r) decode_row(w, row + r, decoded + r * w.columns);
    Matrix floats{};
    floats.columns = w.columns;
    floats.data = reinterpret_cast<const uint8_t*>(decoded);
    floats.row_bytes = 4 * int64_t(w.columns);
    for_each_batch<kFloatTileInputs>(count, [&](auto inputs, int first) {
      float* shifted[decltype(inputs)::value];
      for (int i = 0; i < inputs.value; ++i) shifted[i] = out[first + i] + row;
      Streams still{floats.data, 0, 0};
      multiply_dense_rows<FloatStep<Encoding::F32>, decltype(inputs)::value>(floats, 0, rows, 0, x + first, shifted,
                                                                             still);
    });
  }
}

void multiply_floats(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out, int count) {
  if (w.encoding > Encoding::BF16) return multiply_decoded(w, begin, end, x, out, count);
  with_float_type(w.encoding,
                  [&](auto type) { multiply_dense<FloatStep<decltype(type)::value>>(w, begin, end, x, out, count); });
}
