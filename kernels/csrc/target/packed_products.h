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

// One part of one weight row.
template <class Form>
struct Unpacked {
  Bytes codes[8];
  Floats scale[Form::kHalves];
};

// Adds one part's products to totals[input][row].
template <class Form, int Rows, int Inputs>
MTP_INLINE void add_part(const Unpacked<Form>* w, const typename Form::Part* const* x, int part,
                         Floats (&totals)[Inputs][Rows]) {
  MTP_UNROLLED for (int half = 0; half < Form::kHalves; ++half) {
    Dot dots[Inputs][Rows];
    MTP_UNROLLED for (int pair = 0; pair < Inputs * Rows; ++pair) {
      Dot& dot = dots[pair / Rows][pair % Rows] = Dot{};
      if constexpr (Form::kZero == Zero::Whole) dot.total = x[pair / Rows][part].zero[half];
    }
    MTP_UNROLLED for (int step = 0; step < Form::kSteps; ++step) {
      const int v = half * Form::kSteps + step;
      MTP_UNROLLED for (int pair = 0; pair < Inputs * Rows; ++pair) {
        const int r = pair / Inputs, i = pair % Inputs;
        add_products<Form::kBits, Form::kSteps>(dots[i][r], step, w[r].codes[v], x[i][part].codes[v]);
      }
    }
    MTP_UNROLLED for (int pair = 0; pair < Inputs * Rows; ++pair) {
      const int i = pair / Rows, r = pair % Rows;
      Floats scaled = __builtin_convertvector(dots[i][r].total, Floats);
      if constexpr (Form::kZero == Zero::Scaled)
        scaled = fma(scaled, x[i][part].scale[half], (Floats)x[i][part].zero[half]);
      else
        scaled *= x[i][part].scale[half];
      totals[i][r] = fma(scaled, w[r].scale[half], totals[i][r]);
    }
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

// For Together inputs, whose totals then stay in registers; or if that is 0, for `count` of them in turn.
template <class Format, int Together>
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
  // The streams take turns of one row, or of four short ones. A stream's last turn asks for its first in the next
  // range.
  const bool is_short = w.row_bytes < kStreamAhead / 2;
  const int64_t quarter = kPrefersStreams ? (end - begin) / (kStreams * kRowsAtOnce) * kRowsAtOnce : 0;
  const int64_t turn = is_short ? kRowsAtOnce : 1;
  const int64_t near = !kPrefersStreams        ? 2 * kStreamAhead + (Format::kScaleInBlock ? 0 : 2 * w.row_bytes)
                       : Format::kScaleInBlock ? kStreamAhead
                                               : turn * w.row_bytes + kStreamAhead / 2;
  for (int64_t n = 0; begin + n * kRowsAtOnce < end; ++n) {
    int64_t first = begin + n * kRowsAtOnce, stride = 1, ahead = near;
    if (n < quarter) {
      first = is_short ? begin + n % kStreams * quarter + n / kStreams * turn : begin + n;
      stride = is_short ? 1 : quarter;
      if (n + turn >= quarter) ahead = (end - begin - quarter + turn) * w.row_bytes;
    }
    const int rows = end - first < kRowsAtOnce ? int(end - first) : kRowsAtOnce;
    unpacker.start(first, rows, stride);
    Floats by_row[kEach * kMostTurns][kRowsAtOnce];
    for (int row = 0; row < kRowsAtOnce; ++row) {
      Floats totals[kMostTurns][kEach][1] = {};
      if (row < rows) {
        unpacker.row(row, ahead, [&](int part, const Bytes* codes, const Floats* scale) MTP_LAMBDA {
          Unpacked<Form> held;
          unroll<8>([&](auto v) MTP_LAMBDA { held.codes[v.value] = codes[v.value]; });
          unroll<Form::kHalves>([&](auto half) MTP_LAMBDA { held.scale[half.value] = scale[half.value]; });
          for (int t = 0; t < turns; ++t) add_part<Form>(&held, x + t, part, totals[t]);
        });
        for (int t = 0; t < turns; ++t)
          add_offsets<Form>(unpacker.offsets(row), unpacker.offset_count, 0, x + t, unpacker.parts, totals[t]);
      }
      MTP_UNROLLED for (int i = 0; i < kEach * kMostTurns; ++i) by_row[i][row] = totals[i / kEach][i % kEach][0];
    }
    for (int i = 0; i < kEach * turns; ++i) store_sums(by_row[i], rows, out[i] + first, stride);
  }
}

constexpr int kPanelBytes = 160 << 10;  // it is on the stack, of which a thread on macOS has 512 KB
constexpr int kPanelRows = 32;          // at most
constexpr int kInputBytes = 24 << 10;   // of inputs that stay in the L1 cache while a panel passes

// Unpacked weights, four rows at a time: those rows' first parts, their second ones..., then each row's offsets.
template <class Form>
struct Panel {
  uint8_t* data;
  int parts, offset_count;

  int offset_stride() const { return Form::kOffsets ? (offset_count + kLanes - 1) / kLanes * kLanes : 0; }
  int row_bytes() const { return parts * int(sizeof(Unpacked<Form>)) + offset_stride() * int(sizeof(float)); }
  Unpacked<Form>* codes(int first) const { return reinterpret_cast<Unpacked<Form>*>(data + first * row_bytes()); }
  float* offsets(int first) const { return reinterpret_cast<float*>(codes(first) + parts * kRowsAtOnce); }
};

template <class Format>
void unpack_panel(const Matrix& w, int64_t begin, int rows, const Panel<FormOf<Format>>& panel) {
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, space);
  const int stride = panel.offset_stride();
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int some = rows - first < kRowsAtOnce ? rows - first : kRowsAtOnce;
    Unpacked<FormOf<Format>>* held = panel.codes(first);
    float* offsets = panel.offsets(first);
    if (some < kRowsAtOnce) __builtin_memset(held, 0, kRowsAtOnce * panel.row_bytes());
    unpacker.start(begin + first, some);
    for (int row = 0; row < some; ++row) {
      unpacker.row(
          row, kPrefetchBytes + (Format::kScaleInBlock ? 0 : kRowsAtOnce * w.row_bytes),
          [&](int part, const Bytes* codes, const Floats* scale) MTP_LAMBDA {
            auto& to = held[part * kRowsAtOnce + row];
            unroll<8>([&](auto v) MTP_LAMBDA { to.codes[v.value] = codes[v.value]; });
            unroll<FormOf<Format>::kHalves>([&](auto half) MTP_LAMBDA { to.scale[half.value] = scale[half.value]; });
          });
      for (int at = 0; at < stride; at += kLanes)
        store(offsets + row * stride + at, load<Floats>(unpacker.offsets(row) + at));
    }
  }
}

// Asks for the next panel's bytes a little at a time, so that they arrive while this one is multiplied.
struct Lookahead {
  const uint8_t* next;
  int step;  // bytes

  MTP_INLINE void advance() {
    for (int at = 0; at < step; at += 64) prefetch(next + at);
    next += step;
  }
};

template <class Form, int Inputs>
MTP_INLINE void multiply_tile(const Panel<Form>& panel, int first, int rows, const void* const* inputs,
                              float* const* out, int64_t place, Lookahead& lookahead) {
  const typename Form::Part* x[Inputs];
  unroll<Inputs>([&](auto i) MTP_LAMBDA { x[i.value] = static_cast<const typename Form::Part*>(inputs[i.value]); });
  Floats totals[Inputs][kRowsAtOnce];
  unroll<Inputs * kRowsAtOnce>([&](auto n)
                                   MTP_LAMBDA { totals[n.value / kRowsAtOnce][n.value % kRowsAtOnce] = Floats{}; });
  const Unpacked<Form>* w = panel.codes(first);
  int part = 0;
  do {
    lookahead.advance();
    add_part<Form>(w + part * kRowsAtOnce, x, part, totals);
  } while (++part < panel.parts);
  add_offsets<Form>(panel.offsets(first), panel.offset_count, panel.offset_stride(), x, panel.parts, totals);
  unroll<Inputs>([&](auto i) MTP_LAMBDA { store_sums(totals[i.value], rows, out[i.value] + place); });
}

// Returns false, having done nothing, if four rows do not fit a panel.
template <class Form>
bool multiply_in_panels(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out, int count,
                        int offset_count, void (*unpack)(const Matrix&, int64_t, int, const Panel<Form>&)) {
  alignas(64) uint8_t storage[kPanelBytes];
  const Panel<Form> panel{storage, parts_in(w.columns), offset_count};
  const int fit = kPanelBytes / panel.row_bytes() / kRowsAtOnce * kRowsAtOnce;
  if (!fit) return false;
  const int tiles_fit = kInputBytes / (kPackedTileInputs * panel.parts * int(sizeof(typename Form::Part)));
  const int block = count <= 16 ? count : kPackedTileInputs * (tiles_fit ? tiles_fit : 1);
  const int most = count <= block ? kRowsAtOnce : fit < kPanelRows ? fit : kPanelRows;
  const int steps = (count + kPackedTileInputs - 1) / kPackedTileInputs * panel.parts;
  // Unpacking takes about as long as four inputs do, and asks for its share of the bytes itself.
  const int step = int(kRowsAtOnce * w.row_bytes * count / (count + 4) / steps) + 1;
  for (int64_t start = begin; start < end; start += most) {
    const int rows = end - start < most ? int(end - start) : most;
    unpack(w, start, rows, panel);
    Lookahead lookahead{w.data + (start + rows) * w.row_bytes + kPrefetchBytes, step};
    for (int input = 0; input < count; input += block) {
      for (int first = 0; first < rows; first += kRowsAtOnce) {
        for_each_batch<kPackedTileInputs>(
            count - input < block ? count - input : block, [&](auto inputs, int at) MTP_LAMBDA {
              multiply_tile<Form, decltype(inputs)::value>(panel, first, rows - first, x + input + at, out + input + at,
                                                           start + first, lookahead);
            });
      }
    }
  }
  return true;
}

void multiply_quantized(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                        int count) {
  with_format(w.encoding, [&](auto format) {
    using Format = decltype(format);
    constexpr int kMostDirect = Format::kMostDirect < kDirectInputs ? Format::kMostDirect : kDirectInputs;
    if (count <= kMostDirect) {
      return unroll<kMostDirect + 1, 1, 1>([&](auto inputs) MTP_LAMBDA {
        if (count == inputs.value) multiply_directly<Format, decltype(inputs)::value>(w, begin, end, x, out, count);
      });
    }
    if constexpr (kMostDirect > 1 && kMostDirect < kFewInputs) {
      if (count <= kFewInputs) return multiply_directly<Format, 0>(w, begin, end, x, out, count);
    }
    const int offset_count = w.columns / Format::group(w) * Format::kOffsetsInGroup;
    if (multiply_in_panels<FormOf<Format>>(w, begin, end, x, out, count, offset_count, unpack_panel<Format>)) return;
    for (int i = 0; i < count; ++i) multiply_directly<Format, 1>(w, begin, end, x + i, out + i, 1);
  });
}
