// Products of weights and activations that are both floats, in tiles of four weight rows and a few inputs.
//
// A Step says how kColumns columns are multiplied: `weights(p, left)` and `inputs(p, left)` load them, of which only
// `left` may exist, and `add(total, weights, inputs)` adds their products to each lane.
#pragma once

// What a tile asks for while it works: kRowsAtOnce streams, each of which moves on by `pace` bytes for a line read.
struct Streams {
  const uint8_t* next;
  int64_t apart;
  int pace;
};

// Rows `first`, `first + stride`..., of which `rows` exist.
template <class Step, int Inputs>
MTP_INLINE void multiply_dense_tile(const Matrix& w, int64_t first, int64_t stride, int rows, const void* const* inputs,
                                    float* const* out, Streams& ahead) {
  const uint8_t* weights[kRowsAtOnce];
  Floats totals[Inputs][kRowsAtOnce];
  unroll<kRowsAtOnce>([&](auto r) MTP_LAMBDA {
    weights[r.value] = w.data + (first + (r.value < rows ? r.value : 0) * stride) * w.row_bytes;
    unroll<Inputs>([&](auto i) MTP_LAMBDA { totals[i.value][r.value] = Floats{}; });
  });
  auto step = [&](int64_t column, int left) MTP_LAMBDA {
    Floats x[Inputs];
    unroll<Inputs>([&](auto i) MTP_LAMBDA {
      x[i.value] = Step::inputs(static_cast<const uint8_t*>(inputs[i.value]) + column * Step::kInputWidth, left);
    });
    unroll<kRowsAtOnce>([&](auto r) MTP_LAMBDA {
      const Floats weight = Step::weights(weights[r.value] + column * Step::kWeightWidth, left);
      unroll<Inputs>([&](auto i) MTP_LAMBDA {
        totals[i.value][r.value] = Step::add(totals[i.value][r.value], weight, x[i.value]);
      });
    });
  };
  // The columns of a cache line, unless two steps at once would not fit the registers.
  constexpr int kLine = Inputs > 3 ? Step::kColumns : 64 / Step::kWeightWidth;
  constexpr int kTurns = 64 / (kLine * Step::kWeightWidth);
  const int pace = (ahead.pace + kTurns - 1) / kTurns;
  int64_t column = 0;
  for (; column + kLine <= w.columns; column += kLine, ahead.next += pace) {
    prefetch_streams<kRowsAtOnce>(ahead.next, ahead.apart);
    unroll<kLine, Step::kColumns>([&](auto at) MTP_LAMBDA { step(column + at.value, Step::kColumns); });
  }
  for (; column < w.columns; column += Step::kColumns) step(column, int(w.columns - column));
  unroll<Inputs>([&](auto i) MTP_LAMBDA { store_four(sum_each(totals[i.value]), rows, out[i.value] + first, stride); });
}

// Takes the tiles of some rows in order, or if `apart` is not zero, four streams of that many rows and then the rest.
template <class Step, int Inputs>
__attribute__((noinline)) void multiply_dense_rows(const Matrix& matrix, int64_t begin, int64_t end, int64_t apart,
                                                   const void* const* x, float* const* out, Streams& streams) {
  const Matrix w = matrix;
  Streams ahead = streams;
  const void* inputs[Inputs];
  unroll<Inputs>([&](auto i) MTP_LAMBDA { inputs[i.value] = x[i.value]; });
  for (int64_t n = 0; begin + n * kRowsAtOnce < end; ++n) {
    const int64_t first = begin + (n < apart ? n : n * kRowsAtOnce);
    const int rows = end - first < kRowsAtOnce ? int(end - first) : kRowsAtOnce;
    multiply_dense_tile<Step, Inputs>(w, first, n < apart ? apart : 1, rows, inputs, out, ahead);
  }
  streams = ahead;
}

constexpr int kDensePanelBytes = 16 << 10;  // of weights that stay in the L1 cache while a few dozen inputs pass

// If the inputs need several tiles, they all meet one panel of rows while the next one is fetched.
template <class Step>
void multiply_dense(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out, int count) {
  const int batches = (count + kFloatTileInputs - 1) / kFloatTileInputs;
  const int64_t fit = kDensePanelBytes / (kRowsAtOnce * w.row_bytes);
  const int64_t most = batches == 1 || count > 48 ? end - begin : kRowsAtOnce * (fit ? fit : 1);
  for (int64_t start = begin; start < end; start += most) {
    const int64_t stop = end - start < most ? end : start + most, quarter = (stop - start) / kRowsAtOnce;
    Streams ahead{w.data + start * w.row_bytes + stream_ahead(), quarter * w.row_bytes, 64};
    if (batches > 1) ahead = {w.data + stop * w.row_bytes, most / kRowsAtOnce * w.row_bytes, (63 + batches) / batches};
    for_each_batch<kFloatTileInputs>(count, [&](auto inputs, int first) {
      multiply_dense_rows<Step, decltype(inputs)::value>(w, start, stop, batches == 1 ? quarter : 0, x + first,
                                                         out + first, ahead);
    });
  }
}
