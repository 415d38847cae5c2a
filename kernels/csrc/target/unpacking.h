// The two sides of a packed product: weights unpacked to codes, and activations quantized to 8 bits in their order.
#pragma once

template <class Body>
MTP_INLINE void with_format(Encoding encoding, Body&& body) {
  switch (encoding) {
    case Encoding::Affine2: return body(Affine<2>{});
    case Encoding::Affine3: return body(Affine<3>{});
    case Encoding::Affine4: return body(Affine<4>{});
    case Encoding::Affine5: return body(Affine<5>{});
    case Encoding::Affine6: return body(Affine<6>{});
    case Encoding::Affine8: return body(Affine<8>{});
    case Encoding::Q4_0: return body(Q4_0{});
    case Encoding::Q8_0: return body(Q8_0{});
    case Encoding::Q4_K: return body(Q4_K{});
    case Encoding::Q5_K: return body(Q5_K{});
    case Encoding::Q6_K: return body(Q6_K{});
    case Encoding::IQ4_XS: return body(IQ4_XS{});
    case Encoding::Q4_1: return body(Q4_1{});
    case Encoding::Q5_0: return body(Q5_0{});
    case Encoding::Q5_1: return body(Q5_1{});
    case Encoding::IQ4_NL: return body(IQ4_NL{});
    case Encoding::MXFP4: return body(MXFP4{});
    case Encoding::Q2_K: return body(Q2_K{});
    case Encoding::Q3_K: return body(Q3_K{});
    case Encoding::IQ2_XXS: return body(IQ2_XXS{});
    case Encoding::IQ2_XS: return body(IQ2_XS{});
    case Encoding::IQ2_S: return body(IQ2_S{});
    case Encoding::IQ3_XXS: return body(IQ3_XXS{});
    case Encoding::IQ3_S: return body(IQ3_S{});
    default: return;
  }
}

// How the code that stands for zero is taken off: from a lane's integer sum, or from that sum once it is scaled.
enum class Zero { None, Whole, Scaled };

// What a product needs to know of a format once it is unpacked. Formats that agree on it share their tiles' code.
template <int Bits, bool Split, Zero Kind, bool Offsets>
struct Form {
  static constexpr int kBits = Bits, kHalves = Split ? 2 : 1, kSteps = 8 / kHalves;
  static constexpr Zero kZero = Kind;
  static constexpr bool kOffsets = Offsets;

  // The activations that meet one part of a unit. A row is its parts, then its sum for each offset.
  struct Part {
    Bytes codes[8];
    Floats scale[kHalves];
    Ints zero[Kind == Zero::None ? 0 : kHalves];  // the lane's sum, times minus the code that stands for zero; if
                                                  // Scaled, as floats
  };
};

template <class Format>
constexpr int kZeroCode = Format::kZero + (Format::kBits == 8 && kUnsignedBytes ? 128 : 0);

template <class Format>
using FormOf = Form<kUnsignedBytes || kBytes == 16 ? 8
                    : Format::kBits < 4            ? 4
                                                   : Format::kBits,
                    Format::kSplit,
                    Format::kZero       ? Zero::Scaled
                    : kZeroCode<Format> ? Zero::Whole
                                        : Zero::None,
                    Format::kOffsets>;

template <class Format>
using Part = typename FormOf<Format>::Part;

MTP_INLINE int parts_in(int columns) { return (columns + 32 * kLanes - 1) / (32 * kLanes); }

size_t quantized_bytes(int columns) { return size_t(parts_in(columns)) * sizeof(Part<Q6_K>) + 64; }

// For each byte of a unit's unpacked codes, the weight that it holds, counted from the start of its part.
template <class Format>
struct Order {
  static constexpr int kPart = 32 * kLanes;
  uint16_t weight[kUnit];

  constexpr Order() : weight() {
    for (int at = 0; at < kUnit; ++at) {
      const int part = at / kPart, vector = at / kBytes % 8, lane = at % kBytes / 4;
      weight[at] = uint16_t(Format::weight(part * kLanes + Format::parcel(lane), 4 * vector + at % 4) % kPart);
    }
  }
  const uint16_t* of_part(int part) const { return weight + part * kPart % kUnit; }

  static constexpr bool stay_together(int bytes) {
    for (int at = 0; at < kUnit; ++at) {
      if (Format::weight(at / 32, at % 32) != Format::weight(at / 32, at % 32 - at % bytes) + at % bytes) return false;
    }
    return true;
  }
  static constexpr int kRun = stay_together(4) ? 4 : stay_together(2) ? 2 : 1;
};

template <class Format>
constexpr Order<Format> kOrder;

// Up to kLanes blocks of 32 activations in 8 bits, and zeros after them.
struct QuantizedBlocks {
  alignas(kBytes) uint8_t codes[32 * kLanes];
  float scales[kLanes];    // NaN if an input is not finite
  int32_t totals[kLanes];  // of each block's codes
};

// `left` is the number of activations from x on.
void quantize_blocks(const float* x, int left, QuantizedBlocks& out) {
  typedef uint8_t Narrow __attribute__((vector_size(kLanes)));
  auto most = [](Words a, Words b) MTP_LAMBDA { return a > b ? a : b; };  // of sizes, among which NaN is the largest
  const int blocks = left / 32 < kLanes ? left / 32 : kLanes;
  Words each[kLanes];
  for (int block = 0; block < kLanes; ++block) {
    Words top{};
    MTP_UNROLLED for (int i = 0; block < blocks && i < 32; i += kLanes) {
      prefetch(x + 32 * block + i + kPrefetchBytes / sizeof(float));
      top = most(top, load<Words>(x + 32 * block + i) & 0x7fffffff);
    }
    each[block] = top;
  }
  const Floats sizes = (Floats)combine_each(each, most);
  float inverses[kLanes];
  store(inverses, choose(sizes > 1e-30f, 127 / sizes, Floats{}));
  store(out.scales, sizes / 127 + (sizes - sizes));
  for (int block = 0; block < kLanes; ++block) {
    Words total{};
    MTP_UNROLLED for (int i = 0; i < 32; i += kLanes) {
      const Floats some = block < blocks ? load<Floats>(x + 32 * block + i) : Floats{};
      const Words codes = (Words)(some * inverses[block] + kRounder) - (Words)splat(kRounder);
      store(out.codes + 32 * block + i, __builtin_convertvector(codes, Narrow));
      total += codes;
    }
    each[block] = total;
  }
  store(out.totals, combine_each(each, [](Words a, Words b) MTP_LAMBDA { return a + b; }));
}

template <class Format>
void quantize_as(const Matrix& w, const float* x, uint8_t* out) {
  const int count = parts_in(w.columns), group_shift = __builtin_ctz(Format::group(w));
  Part<Format>* parts = reinterpret_cast<Part<Format>*>(out);
  float* sums = reinterpret_cast<float*>(parts + count);
  if (Format::kOffsets) __builtin_memset(sums, 0, count * kBytes * Format::kOffsetsInGroup);
  for (int part = 0; part < count; ++part) {
    const int first = part * 32 * kLanes;
    QuantizedBlocks blocks;
    quantize_blocks(x + first, w.columns - first, blocks);
    const uint8_t* codes = blocks.codes;
    const float* scales = blocks.scales;
    for (int block = 0; Format::kOffsets && block < kLanes && first + 32 * block < w.columns; ++block) {
      const float total = float(blocks.totals[block]);
      const int group = (first + 32 * block) >> group_shift;
      if constexpr (Format::kOffsetsInGroup == 2) {
        int front = 0;
        for (int i = 0; i < 16; ++i) front += int8_t(codes[32 * block + i]);
        sums[Format::offset_place(2 * group)] = front * scales[block];
        sums[Format::offset_place(2 * group + 1)] = (total - front) * scales[block];
      } else {
        sums[Format::offset_place(group)] += total * scales[block];
      }
    }
    Part<Format>& made = parts[part];
    const uint16_t* order = kOrder<Format>.of_part(part);
    for (int at = 0; at < 32 * kLanes; at += Order<Format>::kRun) {
      __builtin_memcpy(reinterpret_cast<uint8_t*>(made.codes) + at, codes + order[at], Order<Format>::kRun);
    }
    unroll<FormOf<Format>::kHalves>([&](auto half) MTP_LAMBDA {
      constexpr int kHalf = decltype(half)::value;
      made.scale[kHalf] = look_up(scales, constant<Ints, int32_t>([](int lane) {
                                    return Format::weight(Format::parcel(lane), 16 * kHalf) / 32;
                                  }));
      if constexpr (kZeroCode<Format> != 0) {
        constexpr int kSteps = FormOf<Format>::kSteps;
        Dot dot{};
        MTP_UNROLLED for (int v = 0; v < kSteps; ++v)
            add_products<1, kSteps>(dot, v, Bytes{} + 1, made.codes[kHalf * kSteps + v]);
        const Ints zeros = dot.total * -kZeroCode<Format>;
        made.zero[kHalf] = Format::kZero ? (Ints)(__builtin_convertvector(zeros, Floats) * made.scale[kHalf]) : zeros;
      }
    });
  }
}

// One part of one weight row, in registers.
template <class Format>
struct Held {
  Bytes held[8];
  Floats scale[FormOf<Format>::kHalves];

  MTP_INLINE Bytes codes(int v) const { return Format::codes(held, v) ^ uint8_t(kZeroCode<Format> - Format::kZero); }
};

// What an Unpacker keeps in memory. Its own fields then stay in registers, which short rows need.
template <class Format>
struct Workspace {
  static constexpr int kScales = kRowsAtOnce * kMaxPackedColumns / 32 + 4 * kParcels;
  alignas(64) float scale[Format::kScaleInBlock ? 1 : kScales];
  alignas(64) float offset[Format::kOffsets ? kScales * Format::kOffsetsInGroup : 1];
  alignas(64) uint16_t indices[Format::kIndices ? kMaxPackedColumns / (32 * kLanes) * Format::kIndices : 1];
  uint8_t copy[kMaxPackedColumns / kUnit * Format::kUnitBytes + Format::kOverread];

  __attribute__((noinline, cold)) const uint8_t* padded(const uint8_t* row, int64_t bytes, int64_t reach) {
    __builtin_memset(copy, 0, reach);
    __builtin_memcpy(copy, row, bytes);
    return copy;
  }
};

// The bytes that are read from the start of a row.
template <class Format>
MTP_INLINE int64_t reach_of(const Matrix& w) {
  return (w.columns + kUnit - 1) / kUnit * Format::kUnitBytes + Format::kOverread;
}

// A format whose scales come with each part makes offsets for whole parts.
template <class Format>
MTP_INLINE int offsets_in_row(const Matrix& w) {
  return (Format::kScaleInBlock ? parts_in(w.columns) * kLanes : w.columns / Format::group(w)) *
         Format::kOffsetsInGroup;
}

// Unpacks a matrix's rows, a part at a time.
template <class Format>
class Unpacker {
 public:
  const int group_shift, groups, offset_count, parts;

  MTP_INLINE Unpacker(const Matrix& w, Workspace<Format>& space)
      : group_shift(__builtin_ctz(Format::group(w))),
        groups(w.columns >> group_shift),
        offset_count(offsets_in_row<Format>(w)),
        parts(parts_in(w.columns)),
        w_(w),
        space_(space),
        groups_in_part_(32 * kLanes >> group_shift),
        reach_(reach_of<Format>(w)),
        last_safe_(uintptr_t(w.data) + w.rows * w.row_bytes - reach_),
        index_(constant<Ints, int32_t>([](int lane) { return Format::parcel(lane); }) >> (group_shift - 5)) {}

  // Takes the scales of rows `first`, `first + stride`... Doing a few at once keeps their stores apart from their
  // loads.
  MTP_INLINE void start(int64_t first, int rows, int64_t stride = 1) {
    first_ = w_.data + first * w_.row_bytes, step_ = stride * w_.row_bytes;
    if constexpr (!Format::kScaleInBlock) {
      const int together = stride == 1 ? rows : 1;
      for (int row = 0; row < rows; row += together)
        Format::read_scales(w_, first + row * stride, together, scales(row));
      store(scales(rows).scale, Floats{});
      if constexpr (Format::kOffsets) store(scales(rows).offset, Floats{});
    }
  }

  MTP_INLINE RowScales scales(int row) const {
    return {space_.scale + row * groups, space_.offset + Format::kOffsets * row * offset_count};
  }

  MTP_INLINE const float* offsets(int row) const { return scales(row).offset; }

  // Calls body(part, one Held for each row) for Rows rows, from the `row`th since start(). A last, partial unit runs
  // on into the row after, where it meets zero activations; only at the end of the matrix does a row come from a
  // padded copy, and then Rows must be 1. It asks for the bytes that are `ahead` of those. It stops `left` parts short.
  template <int Rows, class Body>
  MTP_INLINE void rows(int row, int64_t ahead, Body&& body, int left = 0) {
    const uint8_t* unit = first_ + row * step_;
    if (Rows == 1 && __builtin_expect(uintptr_t(unit) > last_safe_, 0))
      unit = space_.padded(unit, w_.row_bytes, reach_);
    if constexpr (Format::kIndices != 0) {
      static_assert(Rows == 1);
      store_indices(unit);
    }
    const bool adjoin = Rows > 1 && step_ == w_.row_bytes;  // then they are asked for as one stream
    const int64_t apart = adjoin ? Format::kUnitBytes : step_, pace = (adjoin ? Rows : 1) * Format::kUnitBytes;
    const uint8_t* wanted = unit + ahead;
    int part = 0;
    do {
      prefetch_streams<Rows, Format::kUnitBytes>(wanted, apart);
      unroll<kParcels, kLanes>([&](auto first) MTP_LAMBDA {
        if (first.value && part == parts) return;
        Held<Format> held[Rows];
        MTP_UNROLLED for (int r = 0; r < Rows; ++r) {
          unpack<decltype(first)::value>(unit + r * step_, scales(row + r), part, held[r]);
        }
        body(part++, held);
      });
      unit += Format::kUnitBytes, wanted += pace;
    } while (part < parts - left);
  }

  // Calls body(row, Held, part) for all four rows, which take turns of a unit. They must need no padded copy.
  template <class Body>
  MTP_INLINE void in_turns(Body&& body) {
    const uint8_t* units = first_;
    for (int part = 0; part < parts; part += kParcels / kLanes, units += Format::kUnitBytes) {
      for (int row = 0; row < kRowsAtOnce; ++row) {
        const uint8_t* unit = units + row * step_;
        MTP_UNROLLED for (int at = 0; at < Format::kUnitBytes; at += 64) __builtin_prefetch(unit + kTurnAhead + at);
        unroll<kParcels, kLanes>([&](auto first) MTP_LAMBDA {
          const int own = part + first.value / kLanes;
          if (first.value && own >= parts) return;
          Held<Format> held;
          unpack<decltype(first)::value>(unit, scales(row), own, held);
          body(row, held, own);
        });
      }
    }
  }

  // The last parts of that row and the next as one, if each is at most half full. See `unpack_halves`.
  MTP_INLINE Held<Format> tails(int row, int64_t ahead) const {
    constexpr int kHalf = Format::kUnitBytes / 2;
    const int64_t before = int64_t(parts - 1) * Format::kUnitBytes;
    const uint8_t *one = first_ + row * step_ + before, *other = one + step_;
    const bool adjoin = step_ == w_.row_bytes;
    prefetch_streams<2, kHalf>(one + ahead + adjoin * before, adjoin ? kHalf : step_);
    Held<Format> held;
    Floats own, next;
    Format::unpack_halves(one, other, held.held);
    Format::template scales<0>(one, &own, nullptr);
    Format::template scales<0>(other, &next, nullptr);
    held.scale[0] = (Floats)low_halves((Bytes)own, (Bytes)next);
    return held;
  }

 private:
  MTP_INLINE void store_indices(const uint8_t* unit) {
    for (int part = 0; part < parts; unit += Format::kUnitBytes) {
      unroll<kParcels, kLanes>([&](auto first) MTP_LAMBDA {
        Format::template indices<decltype(first)::value>(unit, space_.indices + part++ * Format::kIndices);
      });
    }
  }

  template <int First>
  MTP_INLINE void unpack(const uint8_t* unit, RowScales own, int part, Held<Format>& out) const {
    if constexpr (Format::kIndices != 0)
      Format::template unpack<First>(unit, out.held, w_.grid, space_.indices + part * Format::kIndices);
    else
      Format::template unpack<First>(unit, out.held);
    if constexpr (Format::kScaleInBlock) {
      Format::template scales<First>(unit, out.scale, own.offset + part * kLanes * Format::kOffsetsInGroup);
    } else {
      out.scale[0] = look_up(own.scale + part * groups_in_part_, index_);
    }
  }

  const Matrix w_;
  Workspace<Format>& space_;
  const int64_t groups_in_part_, reach_;
  const uintptr_t last_safe_;
  const uint8_t* first_ = nullptr;
  int64_t step_ = 0;
  const Ints index_;  // of each lane's scale
};

template <class Format>
void decode_packed_row(const Matrix& w, int64_t row, float* out) {
  Workspace<Format> space;
  Unpacker<Format> unpacker(w, space);
  unpacker.start(row, 1);
  unpacker.template rows<1>(0, w.row_bytes, [&](int part, const Held<Format>* held) MTP_LAMBDA {
    Bytes codes[8];
    MTP_UNROLLED for (int v = 0; v < 8; ++v) codes[v] = held->codes(v);
    uint8_t natural[32 * kLanes];
    float scales[2 * kLanes];  // per 16 weights
    for (int at = 0; at < 32 * kLanes; at += Order<Format>::kRun) {
      __builtin_memcpy(natural + kOrder<Format>.of_part(part)[at], reinterpret_cast<const uint8_t*>(codes) + at,
                       Order<Format>::kRun);
    }
    unroll<2 * kLanes>([&](auto i) MTP_LAMBDA {
      constexpr int kLane = decltype(i)::value / 2, kHalf = decltype(i)::value % 2, kParcel = Format::parcel(kLane);
      scales[Format::kSplit ? Format::weight(kParcel, 16 * kHalf) / 16 : 2 * kParcel + kHalf] =
          held->scale[Format::kSplit ? kHalf : 0][kLane];
    });
    for (int at = 0, column = part * 32 * kLanes; at < 32 * kLanes && column < w.columns;
         at += kLanes, column += kLanes) {
      const int place = Format::offset_place(column * Format::kOffsetsInGroup >> unpacker.group_shift);
      const float offset = Format::kOffsets ? unpacker.offsets(0)[place] : 0;
      const Floats code =
          kUnsignedBytes ? __builtin_convertvector((Ints)load_bytes(natural + at), Floats) : load_int8(natural + at);
      store(out + column, fma(code - float(kZeroCode<Format>), splat(scales[at / 16]), splat(offset)));
    }
  });
}

void quantize(const Matrix& w, const float* x, uint8_t* out) {
  with_format(w.encoding, [&](auto format) { quantize_as<decltype(format)>(w, x, out); });
}
