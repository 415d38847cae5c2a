// Panel products with Arm's i8mm, whose smmla multiplies 8 codes of each of two rows by 8 of each of two inputs.
//
// A vector of sums then holds one parcel of two rows and two inputs, where elsewhere it holds four parcels of one row
// and one input. Each lane still gets the same operations in the same order, so the results have the same bits.
#pragma once

constexpr int kPairsAtOnce = 3;              // of inputs
constexpr int kPairedInputBytes = 96 << 10;  // on the stack, beside the panel

// Vector 4 * n + parcel of `out` becomes slots 8 * n and on of that parcel: eight of a's, then eight of b's.
MTP_INLINE void pair_codes(const Bytes (&a)[8], const Bytes (&b)[8], Bytes* out) {
  MTP_UNROLLED for (int n = 0; n < 4; ++n) transpose({a[2 * n], a[2 * n + 1], b[2 * n], b[2 * n + 1]}, out + 4 * n);
}

// One part of two weight rows. It takes the place of their Unpacked, and their scales alternate.
template <class Form>
struct RowPair {
  Bytes codes[16];
  float scale[Form::kHalves][2 * kLanes];
};

// One part of two inputs, whose scales and zeros alternate likewise.
template <class Form>
struct InputPair {
  Bytes codes[16];
  float scale[Form::kHalves][2 * kLanes], zero[Form::kHalves][2 * kLanes];
};

MTP_INLINE void alternate(Floats a, Floats b, float* out) {
  store(out, low_words((Bytes)a, (Bytes)b));
  store(out + kLanes, high_words((Bytes)a, (Bytes)b));
}

template <class Form>
void pair_rows(const Panel<Form>& panel, int rows) {
  static_assert(sizeof(RowPair<Form>) == 2 * sizeof(Unpacked<Form>));
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    for (Unpacked<Form>*w = panel.codes(first), *end = w + panel.parts * kRowsAtOnce; w < end; w += 2) {
      RowPair<Form> pair;
      pair_codes(w[0].held, w[1].held, pair.codes);
      for (int half = 0; half < Form::kHalves; ++half) alternate(w[0].scale[half], w[1].scale[half], pair.scale[half]);
      store(w, pair);
    }
  }
}

template <class Form>
void pair_inputs(const typename Form::Part* a, const typename Form::Part* b, int parts, InputPair<Form>* out) {
  static_assert(Form::kZero != Zero::Whole, "codes are signed on Arm");
  for (int part = 0; part < parts; ++part, ++a, ++b, ++out) {
    pair_codes(a->codes, b->codes, out->codes);
    for (int half = 0; half < Form::kHalves; ++half) {
      alternate(a->scale[half], b->scale[half], out->scale[half]);
      if constexpr (Form::kZero == Zero::Scaled)
        alternate((Floats)a->zero[half], (Floats)b->zero[half], out->zero[half]);
    }
  }
}

// One parcel's totals over all parts, for two pairs of rows. A vector's lanes are row 0 with each input, then row 1.
template <class Form, int Pairs>
MTP_INLINE void multiply_parcel(const uint8_t* rows, const InputPair<Form>* x, int parts, int parcel,
                                Floats (&totals)[Pairs][2]) {
  auto both = [&](const void* p) MTP_LAMBDA { return (Bytes)(Longs{} + load<uint64_t>((const float*)p + 2 * parcel)); };
  for (int part = 0; part < parts; ++part, rows += 2 * sizeof(RowPair<Form>)) {
    MTP_UNROLLED for (int half = 0; half < Form::kHalves; ++half) {
      MTP_UNROLLED for (int tile = 0; tile < 2 * Pairs; ++tile) {
        const uint8_t* w = rows + tile % 2 * sizeof(RowPair<Form>);
        const InputPair<Form>& in = x[tile / 2 * parts + part];
        int32x4_t dots{};
        MTP_UNROLLED for (int step = 0; step < Form::kSteps / 2; ++step) {
          const int v = 4 * (half * Form::kSteps / 2 + step) + parcel;
          dots = vmmlaq_s32(dots, load<int8x16_t>(w + v * kBytes), (int8x16_t)in.codes[v]);
        }
        Floats scaled = __builtin_convertvector((Ints)dots, Floats);
        if constexpr (Form::kZero == Zero::Scaled)
          scaled = fma(scaled, (Floats)both(in.scale[half]), (Floats)both(in.zero[half]));
        else
          scaled *= (Floats)both(in.scale[half]);
        const Bytes scales = both(w + offsetof(RowPair<Form>, scale) + half * 2 * kBytes);
        totals[tile / 2][tile % 2] = fma(scaled, (Floats)low_words(scales, scales), totals[tile / 2][tile % 2]);
      }
    }
  }
}

// Four rows of a panel, and `count` inputs, of which `paired` holds the pairs.
template <class Form, int Pairs>
MTP_INLINE void multiply_paired_tile(const Panel<Form>& panel, int first, int rows, const InputPair<Form>* paired,
                                     const void* const* inputs, float* const* out, int count, int64_t place) {
  Bytes by_parcel[Pairs][2][4];
  for (int parcel = 0; parcel < 4; ++parcel) {
    Floats totals[Pairs][2] = {};
    multiply_parcel(reinterpret_cast<const uint8_t*>(panel.codes(first)), paired, panel.parts, parcel, totals);
    MTP_UNROLLED for (int n = 0; n < 2 * Pairs; ++n) by_parcel[n / 2][n % 2][parcel] = (Bytes)totals[n / 2][n % 2];
  }
  for (int pair = 0; pair < Pairs; ++pair) {
    Bytes sums[2 * kRowsAtOnce];  // by row, then input
    transpose(by_parcel[pair][0], sums);
    transpose(by_parcel[pair][1], sums + 4);
    for (int i = 2 * pair; i < 2 * pair + 2 && i < count; ++i) {
      Floats totals[1][kRowsAtOnce];
      MTP_UNROLLED for (int r = 0; r < kRowsAtOnce; ++r) totals[0][r] = (Floats)sums[2 * r + i % 2];
      const auto* x = static_cast<const typename Form::Part*>(inputs[i]);
      add_offsets<Form>(panel.offsets(first), panel.offset_count, panel.offset_stride(), &x, panel.parts, totals);
      store_sums(totals[0], rows, out[i] + place);
    }
  }
}

// Returns false, having done nothing, if the rows are too long.
template <class Form>
__attribute__((noinline)) bool multiply_in_pairs(const Matrix& w, int64_t begin, int64_t end, const void* const* x,
                                                 float* const* out, int count, int offset_count,
                                                 void (*unpack)(const Matrix&, int64_t, int, const Panel<Form>&)) {
  alignas(64) uint8_t storage[kPanelBytes];
  InputPair<Form> paired[kPairedInputBytes / sizeof(InputPair<Form>)];
  const Panel<Form> panel{storage, parts_in(w.columns), offset_count};
  const int fit = kPanelBytes / panel.row_bytes() / kRowsAtOnce * kRowsAtOnce,
            most = fit < kPanelRows ? fit : kPanelRows;
  if (!fit || kPairsAtOnce * panel.parts * sizeof(InputPair<Form>) > sizeof paired) return false;
  const int pairs = (count + 1) / 2,
            step = int(kRowsAtOnce * w.row_bytes / ((pairs + kPairsAtOnce - 1) / kPairsAtOnce));
  for (int64_t start = begin; start < end; start += most) {
    const int rows = end - start < most ? int(end - start) : most;
    unpack(w, start, rows, panel);
    pair_rows(panel, rows);
    Lookahead lookahead{w.data + (start + rows) * w.row_bytes, step};
    for_each_batch<kPairsAtOnce>(pairs, [&](auto some, int at) {
      auto input = [&](int i) { return static_cast<const typename Form::Part*>(x[i < count ? i : i - 1]); };
      for (int n = 0; n < some.value; ++n)
        pair_inputs<Form>(input(2 * (at + n)), input(2 * (at + n) + 1), panel.parts, paired + n * panel.parts);
      for (int first = 0; first < rows; first += kRowsAtOnce) {
        lookahead.advance();
        multiply_paired_tile<Form, decltype(some)::value>(panel, first, rows - first, paired, x + 2 * at, out + 2 * at,
                                                          count - 2 * at, start + first);
      }
    });
  }
  return true;
}
