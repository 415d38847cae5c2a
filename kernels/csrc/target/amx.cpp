// What AMX adds to a target: products of bfloat16 weights and activations in tile registers. One input takes the same
// path as many, and a sum goes through the columns in order, so that a row's bits do not depend on its neighbours.
#include <immintrin.h>

#include "../kernels.h"

namespace mtp {
namespace {

// clang-format off: each header uses the ones above it
#include "../simd/avx512.h"
#include "tiling.h"
// clang-format on

constexpr int kSide = 16;           // rows of a tile, each of which is one vector
constexpr int kTileColumns = 32;    // of bfloat16
constexpr int kSpanColumns = 2048;  // that are rearranged at once, in 128 KB of stack
constexpr int kSpanTiles = kSpanColumns / kTileColumns;

struct Tile {
  Bytes rows[kSide];
};

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// These are assembly because GCC's intrinsics do not say that they touch memory.
MTP_INLINE void configure(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
MTP_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Register>
MTP_INLINE void load_tile(const void* p, int64_t stride = sizeof(Bytes)) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(p), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
MTP_INLINE void store_tile(Tile& tile) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(&tile), "r"(sizeof(Bytes)), "i"(Register) : "memory");
}

// Registers 0..3 are the sums of two groups of inputs, in 4 and 5, with two of weight rows, in 6 and 7.
template <int Group, int Side>
MTP_INLINE void add_tile_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * Group + Side), "i"(4 + Group), "i"(6 + Side));
}

// The first `left` bytes at p, or all that a vector holds.
MTP_INLINE Bytes load_some(const void* p, int left) { return left >= kBytes ? load<Bytes>(p) : load_first(p, left); }

// Word j of row i becomes word i of row j. Four perfect shuffles of the rows do that.
MTP_INLINE void transpose_words(Tile& tile) {
  const Ints low = constant<Ints, int32_t>([](int i) { return i / 2 + i % 2 * kSide; }), high = low + kSide / 2;
  MTP_UNROLLED for (int pass = 0; pass < 4; ++pass) {
    const Tile from = tile;
    MTP_UNROLLED for (int row = 0; row < kSide; ++row) {
      tile.rows[row] = (Bytes)_mm512_permutex2var_epi32((__m512i)from.rows[row / 2], (__m512i)(row % 2 ? high : low),
                                                        (__m512i)from.rows[row / 2 + kSide / 2]);
    }
  }
}

// Some weights as tiles in which a row is two columns of 16 weight rows.
struct Span {
  int64_t first_row;
  int rows, first_column, columns;  // of at most 2 * kSide rows
  Tile tiles[kSpanTiles][2];

  int sides() const { return (rows + kSide - 1) / kSide; }
  int rows_on(int side) const { return rows - side * kSide < kSide ? rows - side * kSide : kSide; }

  void fill(const Matrix& w) {
    for (int side = 0; side < sides(); ++side) {
      const uint8_t* start = w.data + (first_row + side * kSide) * w.row_bytes + 2 * first_column;
      const int last = rows_on(side) - 1;
      for (int column = 0; column < columns; column += kTileColumns) {
        Tile tile;
        MTP_UNROLLED for (int row = 0; row < kSide; ++row) {
          const uint8_t* p = start + (row < last ? row : last) * w.row_bytes + 2 * column;
          prefetch(p + kSide * w.row_bytes);
          tile.rows[row] = load_some(p, 2 * (columns - column));
        }
        transpose_words(tile);
        tiles[column / kTileColumns][side] = tile;
      }
    }
  }
};

// Up to 16 inputs, which a tile loads in place if they are evenly spaced and fill it.
class Group {
 public:
  Group(const void* const* x, int count) : x_(x), count_(count < kSide ? count : kSide), even_(count >= kSide) {
    if (even_) stride_ = address(1) - address(0);
    for (int i = 2; even_ && i < kSide; ++i) even_ = address(i) - address(i - 1) == stride_;
  }

  template <int Register>
  MTP_INLINE void load_into(int column, int left) {
    if (even_ && left >= kTileColumns) return load_tile<Register>(address(0) + 2 * column, stride_);
    for (int i = 0; i < count_; ++i) copy_.rows[i] = load_some(address(i) + 2 * column, 2 * left);
    load_tile<Register>(&copy_);
  }

 private:
  const uint8_t* address(int i) const { return static_cast<const uint8_t*>(x_[i]); }

  const void* const* x_;
  const int count_;
  bool even_;
  int64_t stride_ = 0;
  Tile copy_ = {};
};

// Adds a span's products with up to 32 inputs to those of the columns before it.
void multiply_span(const Span& span, const void* const* x, float* const* out, int count) {
  Tile sums[2][2] = {};
  auto for_each_row_of_sums = [&](auto body) {
    for (int i = 0; i < count; ++i) {
      for (int side = 0; side < span.sides(); ++side) {
        body(sums[i / kSide][side].rows[i % kSide], out[i] + span.first_row + side * kSide,
             __mmask16((1 << span.rows_on(side)) - 1));
      }
    }
  };
  if (span.first_column) {
    for_each_row_of_sums([](Bytes& row, float* p, __mmask16 some) { row = (Bytes)_mm512_maskz_loadu_ps(some, p); });
  }
  unroll<4>([&](auto n) MTP_LAMBDA { load_tile<decltype(n)::value>(&sums[n.value / 2][n.value % 2]); });
  const bool two_sides = span.sides() == 2, two_groups = count > kSide;
  Group front(x, count), back(x + two_groups * kSide, count - kSide);
  for (int column = 0; column < span.columns; column += kTileColumns) {
    const Tile* weights = span.tiles[column / kTileColumns];
    front.load_into<4>(span.first_column + column, span.columns - column);
    load_tile<6>(weights);
    add_tile_products<0, 0>();
    if (two_sides) load_tile<7>(weights + 1), add_tile_products<0, 1>();
    if (!two_groups) continue;
    back.load_into<5>(span.first_column + column, span.columns - column);
    add_tile_products<1, 0>();
    if (two_sides) add_tile_products<1, 1>();
  }
  unroll<4>([&](auto n) MTP_LAMBDA { store_tile<decltype(n)::value>(sums[n.value / 2][n.value % 2]); });
  for_each_row_of_sums([](Bytes& row, float* p, __mmask16 some) { _mm512_mask_storeu_ps(p, some, (__m512)row); });
}

// Each call sets its thread's tiles up and releases them, as another library may use them in between.
void multiply_in_tiles(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                       int count) {
  TileConfig config;
  for (int n = 0; n < 8; ++n) config.row_bytes[n] = sizeof(Bytes), config.rows[n] = kSide;
  configure(config);
  Span span;
  for (span.first_row = begin; span.first_row < end; span.first_row += 2 * kSide) {
    span.rows = end - span.first_row < 2 * kSide ? int(end - span.first_row) : 2 * kSide;
    for (span.first_column = 0; span.first_column < w.columns; span.first_column += kSpanColumns) {
      span.columns = w.columns - span.first_column < kSpanColumns ? w.columns - span.first_column : kSpanColumns;
      span.fill(w);
      for (int i = 0; i < count; i += 2 * kSide)
        multiply_span(span, x + i, out + i, count - i < 2 * kSide ? count - i : 2 * kSide);
    }
  }
  release_tiles();
}

}  // namespace

namespace amx {
void extend(Kernels& kernels) { kernels.multiply_bf16 = multiply_in_tiles; }
}  // namespace amx
}  // namespace mtp
