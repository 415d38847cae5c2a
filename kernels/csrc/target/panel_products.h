// Packed products for many inputs, which meet a panel of rows that is unpacked once.
#pragma once

constexpr int kPanelBytes = 160 << 10;  // it is on the stack, of which a thread on macOS has 512 KB
constexpr int kPanelRows = 32;          // at most
constexpr int kInputBytes = (kFewRegisters ? 16 : 24) << 10;  // of inputs that stay in the L1 cache while a panel passes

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
  const int64_t ahead = kPrefetchBytes + (Format::kScaleInBlock ? 0 : kRowsAtOnce * w.row_bytes);
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int some = rows - first < kRowsAtOnce ? rows - first : kRowsAtOnce;
    Unpacked<FormOf<Format>>* held = panel.codes(first);
    float* offsets = panel.offsets(first);
    if (some < kRowsAtOnce) __builtin_memset(held, 0, kRowsAtOnce * panel.row_bytes());
    unpacker.start(begin + first, some);
    for (int row = 0; row < some; ++row) {
      unpacker.template rows<1>(row, ahead, [&](int part, const Held<Format>* from) MTP_LAMBDA {
        auto& to = held[part * kRowsAtOnce + row];
        MTP_UNROLLED for (int v = 0; v < 8; ++v) to.held[v] = from->codes(v);
        MTP_UNROLLED for (int half = 0; half < FormOf<Format>::kHalves; ++half) to.scale[half] = from->scale[half];
      });
      for (int at = 0; at < stride; at += kLanes)
        store(offsets + row * stride + at, load<Floats>(unpacker.offsets(row) + at));
    }
  }
}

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
  if (kFewRegisters) lookahead.advance();
  do {
    if (!kFewRegisters) lookahead.advance();
    add_part<Form>(w + part * kRowsAtOnce, x, part, totals);
  } while (++part < panel.parts);
  add_offsets<Form>(panel.offsets(first), panel.offset_count, panel.offset_stride(), x, panel.parts, totals);
  unroll<Inputs>([&](auto i) MTP_LAMBDA { store_sums(totals[i.value], rows, out[i.value] + place); });
}

// Returns false, having done nothing, if four rows do not fit a panel.
template <class Form>
__attribute__((noinline)) bool multiply_in_panels(const Matrix& w, int64_t begin, int64_t end, const void* const* x,
                                                  float* const* out, int count, int offset_count,
                                                  void (*unpack)(const Matrix&, int64_t, int, const Panel<Form>&)) {
  alignas(64) uint8_t storage[kPanelBytes];
  const Panel<Form> panel{storage, parts_in(w.columns), offset_count};
  const int fit = kPanelBytes / panel.row_bytes() / kRowsAtOnce * kRowsAtOnce;
  if (!fit) return false;
  const int tiles_fit = kInputBytes / (kPackedTileInputs * panel.parts * int(sizeof(typename Form::Part)));
  const int block = count <= 16 ? count : kPackedTileInputs * (tiles_fit ? tiles_fit : 1);
  const int most = count <= block ? kRowsAtOnce : fit < kPanelRows ? fit : kPanelRows;
  const int steps = (count + kPackedTileInputs - 1) / kPackedTileInputs * (kFewRegisters ? 1 : panel.parts);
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
              // A store that misses the cache holds up the tiles after it, so ask for the next block's lines.
              for (int i = at; (start + first) % 16 == 0 && i < at + inputs.value; ++i)
                prefetch((input + block + i < count ? out[input + block + i] : out[i] + kPanelRows) + start + first);
              multiply_tile<Form, decltype(inputs)::value>(panel, first, rows - first, x + input + at, out + input + at,
                                                           start + first, lookahead);
            });
      }
    }
  }
  return true;
}
