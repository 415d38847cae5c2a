// Packed weights times activations quantized to 8 bits. A few inputs meet each part while it is in registers. For
// more, a panel of rows is unpacked once, and multiplied in tiles. Both make the same sums in the same order.
#pragma once

// Lanes 0..3 become the sums of the four vectors, each added in the same order.
MTP_INLINE Floats sums_of_four(const Floats (&x)[4]) {
  auto pairs = [](Floats a, Floats b) MTP_LAMBDA {
    return (Bytes)((Floats)low_words((Bytes)a, (Bytes)b) + (Floats)high_words((Bytes)a, (Bytes)b));
  };
  const Bytes front = pairs(x[0], x[1]), back = pairs(x[2], x[3]);
  return add_pieces((Floats)low_halves(front, back) + (Floats)high_halves(front, back));
}

MTP_INLINE void store_sums(const Floats (&totals)[kRowsAtOnce], int rows, float* out, int64_t stride = 1) {
  store_four(sums_of_four(totals), rows, out, stride);
}

// One part of one weight row, in a panel.
template <class Form>
struct Unpacked {
  Bytes held[8];
  Floats scale[Form::kHalves];

  MTP_INLINE Bytes codes(int v) const { return held[v]; }
};

// Calls body(input, row). Whichever are fewer can stay in registers while the others pass.
template <int Inputs, int Rows, class Body>
MTP_INLINE void for_pairs(Body&& body) {
  unroll<Inputs * Rows>([&](auto pair) MTP_LAMBDA {
    Rows < Inputs ? body(pair.value / Rows, pair.value % Rows) : body(pair.value % Inputs, pair.value / Inputs);
  });
}

// Adds one part's products to totals[input][row].
template <class Form, class Weights, int Rows, int Inputs>
MTP_INLINE void add_part(const Weights* w, const typename Form::Part* const* x, int part,
                         Floats (&totals)[Inputs][Rows]) {
  MTP_UNROLLED for (int half = 0; half < Form::kHalves; ++half) {
    Dot dots[Inputs][Rows];
    for_pairs<Inputs, Rows>([&](int i, int r) MTP_LAMBDA {
      dots[i][r] = Dot{};
      if constexpr (Form::kZero == Zero::Whole) dots[i][r].total = x[i][part].zero[half];
    });
    MTP_UNROLLED for (int step = 0; step < Form::kSteps; ++step) {
      const int v = half * Form::kSteps + step;
      Bytes codes[Rows], inputs[Inputs];
      for_pairs<Inputs, Rows>([&](int i, int r) MTP_LAMBDA {
        if (i == 0) codes[r] = w[r].codes(v);
        if (r == 0) inputs[i] = x[i][part].codes[v];
        if (kFewRegisters && i == 0 && Inputs > 1) keep_in_register(codes[r]);
        if (kFewRegisters && r == 0 && Rows > 1) keep_in_register(inputs[i]);
        add_products<Form::kBits, Form::kSteps>(dots[i][r], step, codes[r], inputs[i]);
      });
    }
    for_pairs<Inputs, Rows>([&](int i, int r) MTP_LAMBDA {
      Floats scaled = __builtin_convertvector(dots[i][r].total, Floats);
      if constexpr (Form::kZero == Zero::Scaled)
        scaled = fma(scaled, x[i][part].scale[half], (Floats)x[i][part].zero[half]);
      else
        scaled *= x[i][part].scale[half];
      totals[i][r] = fma(scaled, w[r].scale[half], totals[i][r]);
    });
  }
}

// An input's last part, with its first half in both halves' lanes, to meet two rows' tails at once.
template <class Part>
MTP_INLINE Part for_both_tails(const Part& x) {
  Part twice;
  MTP_UNROLLED for (int v = 0; v < 8; ++v) twice.codes[v] = low_halves(x.codes[v], x.codes[v]);
  twice.scale[0] = (Floats)low_halves((Bytes)x.scale[0], (Bytes)x.scale[0]);
  twice.zero[0] = (Ints)low_halves((Bytes)x.zero[0], (Bytes)x.zero[0]);
  return twice;
}

// As `add_part` for each row's own last part: a lane gets the same sum, and the lanes past the row's end get none.
template <class Form, class Weights, int Inputs>
MTP_INLINE void add_tails(const Weights& w, const typename Form::Part* const* x, Floats (&totals)[Inputs][2]) {
  Floats both[Inputs][1];
  MTP_UNROLLED for (int i = 0; i < Inputs; ++i) both[i][0] =
      (Floats)low_halves((Bytes)totals[i][0], (Bytes)totals[i][1]);
  add_part<Form>(&w, x, 0, both);
  MTP_UNROLLED for (int i = 0; i < Inputs; ++i) {
    const Bytes first = (Bytes)totals[i][0], sums = (Bytes)both[i][0];
    totals[i][0] = (Floats)low_halves(sums, high_halves(first, first));
    totals[i][1] = (Floats)high_halves(sums, (Bytes)totals[i][1]);
  }
}

// Adds the offsets' share: `count` for each row, which are `stride` apart.
template <class Form, int Rows, int Inputs>
MTP_INLINE void add_offsets(const float* offsets, int count, int stride, const typename Form::Part* const* x, int parts,
                            Floats (&totals)[Inputs][Rows]) {
  for (int at = 0; Form::kOffsets && at < count; at += kLanes) {
    MTP_UNROLLED for (int pair = 0; pair < Inputs * Rows; ++pair) {
      const int i = pair / Rows, r = pair % Rows;
      const Floats sums = load<Floats>(reinterpret_cast<const float*>(x[i] + parts) + at);
      totals[i][r] = fma(load<Floats>(offsets + r * stride + at), sums, totals[i][r]);
    }
  }
}

constexpr int kFewInputs = 8;

// For Together inputs, whose totals then stay in registers; or if that is 0, for `count` of them in turn. They meet
// Rows rows at once; several must be read in place, and come in whole fours.
template <class Format, int Together, int Rows = 1>
__attribute__((noinline)) void multiply_directly(const Matrix& w, int64_t begin, int64_t end, const void* const* inputs,
                                                 float* const* out, int count) {
  using Form = FormOf<Format>;
  constexpr int kEach = Together ? Together : 1, kMostTurns = Together ? 1 : kFewInputs;
  const int turns = Together ? 1 : count;
  const Part<Format>* x[kEach * kMostTurns];
  MTP_UNROLLED for (int i = 0; i < kEach * kMostTurns; ++i) x[i] =
      static_cast<const Part<Format>*>(inputs[i % (kEach * turns)]);
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, space);
  // Half of a wide vector would be idle in a short last part, so two rows' go together.
  constexpr bool kCanPair = Format::kPairsTails && Rows == 2;
  const bool pairs = kCanPair && unpacker.parts > 1 && (w.columns - 1) % kUnit < kUnit / 2;
  Part<Format> doubled_tails[kCanPair ? kEach : 1];
  const Part<Format>* tails[kEach] = {};
  if constexpr (kCanPair) {
    for (int i = 0; i < kEach; ++i) {
      if (pairs) doubled_tails[i] = for_both_tails(x[i][unpacker.parts - 1]);
      tails[i] = doubled_tails + i;
    }
  }
  // The streams take turns of one row, or of four short ones. A stream's last turn asks for its first in the next
  // range.
  const bool is_short = w.row_bytes < kStreamAhead / 2;
  const int64_t quarter = kFetchesFar ? 0 : (end - begin) / (kStreams * kRowsAtOnce) * kRowsAtOnce;
  const int64_t turn = is_short ? kRowsAtOnce : 1;
  const int64_t near = kFetchesFar             ? kFarAhead + (Rows - 1) * w.row_bytes
                       : Format::kScaleInBlock ? kStreamAhead
                                               : turn * w.row_bytes + kStreamAhead / 2;
  for (int64_t n = 0; begin + n * kRowsAtOnce < end; ++n) {
    int64_t first = begin + n * kRowsAtOnce, stride = 1, ahead = near;
    if (n < quarter) {
      first = is_short ? begin + n % kStreams * quarter + n / kStreams * turn : begin + n;
      stride = is_short ? 1 : quarter;
      if (n + turn >= quarter) ahead = (end - begin - quarter + turn) * w.row_bytes;
    }
    const int rows = Rows == 1 && end - first < kRowsAtOnce ? int(end - first) : kRowsAtOnce;
    unpacker.start(first, rows, stride);
    Floats by_row[kEach * kMostTurns][kRowsAtOnce];
    for (int row = 0; row < kRowsAtOnce; row += Rows) {
      Floats totals[kMostTurns][kEach][Rows];
      MTP_UNROLLED for (int i = 0; i < kEach * kMostTurns * Rows; ++i) {
        totals[i / Rows / kEach][i / Rows % kEach][i % Rows] = Floats{};
      }
      if (row < rows) {
        auto add = [&](int part, const Held<Format>* held) MTP_LAMBDA {
          for (int t = 0; t < turns; ++t) add_part<Form>(held, x + t, part, totals[t]);
        };
        unpacker.template rows<Rows>(row, ahead, add, pairs);
        if constexpr (kCanPair) {
          if (pairs) add_tails<Form>(unpacker.tails(row, ahead), tails, totals[0]);
        }
        const int offsets = unpacker.offset_count;
        for (int t = 0; t < turns; ++t)
          add_offsets<Form>(unpacker.offsets(row), offsets, offsets, x + t, unpacker.parts, totals[t]);
      }
      MTP_UNROLLED for (int i = 0; i < kEach * kMostTurns * Rows; ++i) {
        by_row[i / Rows][row + i % Rows] = totals[i / Rows / kEach][i / Rows % kEach][i % Rows];
      }
    }
    for (int i = 0; i < kEach * turns; ++i) store_sums(by_row[i], rows, out[i] + first, stride);
  }
}

// The end of the rows from `begin` that come in fours and need no padded copy.
template <class Format>
int64_t whole_fours(const Matrix& w, int64_t begin, int64_t end) {
  end -= (end - begin) % kRowsAtOnce;
  while (end > begin && (w.rows - end + 1) * w.row_bytes < reach_of<Format>(w)) end -= kRowsAtOnce;
  return end;
}

// One input meets four quarters of the rows side by side. Returns the first row that is left.
template <class Format>
__attribute__((noinline)) int64_t multiply_in_turns(const Matrix& w, int64_t begin, int64_t end, const void* input,
                                                    float* out) {
  using Form = FormOf<Format>;
  const Part<Format>* x = static_cast<const Part<Format>*>(input);
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, space);
  const int64_t quarter = (whole_fours<Format>(w, begin, end) - begin) / kRowsAtOnce;
  for (int64_t first = begin; first < begin + quarter; ++first) {
    unpacker.start(first, kRowsAtOnce, quarter);
    Floats totals[kRowsAtOnce][1][1], by_row[kRowsAtOnce];
    MTP_UNROLLED for (auto& total : totals) total[0][0] = Floats{};
    unpacker.in_turns([&](int row, const Held<Format>& held, int part)
                          MTP_LAMBDA { add_part<Form>(&held, &x, part, totals[row]); });
    MTP_UNROLLED for (int row = 0; row < kRowsAtOnce; ++row) {
      add_offsets<Form>(unpacker.offsets(row), unpacker.offset_count, 0, &x, unpacker.parts, totals[row]);
      by_row[row] = totals[row][0][0];
    }
    store_sums(by_row, kRowsAtOnce, out + first, quarter);
  }
  return begin + kRowsAtOnce * quarter;
}
