// Products with float32 activations.
#pragma once

template <Encoding Type, int Rows, int Inputs>
void multiply_float_tiles(const Matrix& matrix, int64_t begin, int64_t end, const void* const* inputs,
                          float* const* out, int ahead) {
  const Matrix w = matrix;
  const int64_t quarter = (end - begin) / Rows;  // each row of a tile is a stream
  for (int64_t n = 0; begin + n * Rows < end; ++n) {
    int64_t rows[Rows];
    const uint8_t* weights[Rows];
    unroll<Rows>([&](auto r) MTP_LAMBDA {
      const int64_t left_over = begin + n * Rows + r.value;
      rows[r.value] = n < quarter ? begin + r.value * quarter + n : left_over < end ? left_over : end - 1;
      weights[r.value] = w.data + rows[r.value] * w.row_bytes;
    });
    Floats totals[Rows][Inputs] = {};
    auto step = [&](int column, int left) MTP_LAMBDA {
      Floats x[Inputs];
      unroll<Inputs>([&](auto i) MTP_LAMBDA {
        x[i.value] = widen_some(static_cast<const float*>(inputs[i.value]) + column, left);
      });
      unroll<Rows>([&](auto r) MTP_LAMBDA {
        const Floats weight = widen_some<Type>(weights[r.value] + column * kWidth<Type>, left);
        unroll<Inputs>(
            [&](auto i) MTP_LAMBDA { totals[r.value][i.value] = fma(weight, x[i.value], totals[r.value][i.value]); });
      });
    };
    // The columns of a cache line, unless two steps at once would not fit the registers.
    constexpr int kLine = 64 / kWidth<Type> < kLanes || Inputs > 3 ? kLanes : 64 / kWidth<Type>;
    int column = 0;
    for (; column + kLine <= w.columns; column += kLine) {
      unroll<Rows>([&](auto r) MTP_LAMBDA { prefetch_near(weights[r.value] + column * kWidth<Type> + ahead); });
      unroll<kLine, kLanes>([&](auto at) MTP_LAMBDA { step(column + at.value, kLanes); });
    }
    for (; column < w.columns; column += kLanes) step(column, w.columns - column);
    unroll<Rows * Inputs>([&](auto pair) MTP_LAMBDA {
      constexpr int r = decltype(pair)::value / Inputs, i = decltype(pair)::value % Inputs;
      out[i][rows[r]] = sum(totals[r][i]);
    });
  }
}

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
      multiply_float_tiles<Encoding::F32, 4, decltype(inputs)::value>(floats, 0, rows, x + first, shifted, 0);
    });
  }
}

void multiply_floats(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out, int count) {
  if (w.encoding > Encoding::BF16) return multiply_decoded(w, begin, end, x, out, count);
  with_float_type(w.encoding, [&](auto type) {
    for_each_batch<kFloatTileInputs>(count, [&](auto inputs, int first) {
      multiply_float_tiles<decltype(type)::value, 4, decltype(inputs)::value>(w, begin, end, x + first, out + first,
                                                                              first ? 0 : kStreamAhead);
    });
  });
}
