// Approximate products with a one-bit copy of a matrix, by table look-up.
//
// A panel is kBytes rows, and a chunk is 8 * kLanes columns. In a chunk, vector l holds a byte for
// each row of the panel, whose bit k is the sign of column k * kLanes + l. Each half of that byte
// indexes a table of the 16 signed sums of its four activations.
#pragma once

constexpr int kSignChunk = 8 * kLanes;

struct SignTables {
  uint8_t sums[kLanes][2][16];  // in steps, from 0 to 126 about 63
  alignas(16) float step;
};

MTP_INLINE int sign_chunks(int columns) { return (columns + kSignChunk - 1) / kSignChunk; }
size_t sign_panel_bytes(int columns) { return size_t(sign_chunks(columns)) * kLanes * kBytes; }
size_t sign_tables_bytes(int columns) { return sign_chunks(columns) * sizeof(SignTables); }

// Stores the signs of x as `row` of the panel, and returns its values' mean size.
float pack_signs(const float* x, int columns, int row, uint8_t* panel) {
  uint8_t* out = panel + row % kLanes * 4 + row / kLanes;  // so that sums come out in row order
  Floats total{};
  for (int column = 0; column < columns; column += kSignChunk) {
    Words signs{};
    for (int k = 0, at = column; k < 8 && at < columns; ++k, at += kLanes) {
      const Words value = (Words)widen_some(x + at, columns - at);
      signs |= value >> 31 << k;
      total += (Floats)(value & 0x7fffffff);
    }
    for (int l = 0; l < kLanes; ++l, out += kBytes) *out = uint8_t(signs[l]);
  }
  return sum(total) / columns;
}

void make_sign_tables(const float* x, int columns, uint8_t* out) {
  SignTables* tables = reinterpret_cast<SignTables*>(out);
  for (int column = 0; column < columns; column += kSignChunk, ++tables) {
    Floats parts[8], reach[2] = {};
    for (int k = 0, at = column; k < 8; ++k, at += kLanes) {
      parts[k] = at < columns ? widen_some(x + at, columns - at) : Floats{};
      reach[k / 4] += (Floats)((Words)parts[k] & 0x7fffffff);
    }
    const float top = largest(larger(reach[0], reach[1])), inverse = top > 1e-30f ? 63 / top : 0;
    tables->step = top / 63;
    for (int entry = 0; entry < 32; ++entry) {
      Floats total{};
      for (int k = 0; k < 4; ++k) total += entry >> k & 1 ? -parts[entry / 16 * 4 + k] : parts[entry / 16 * 4 + k];
      const Words steps = (Words)(total * inverse + (kRounder + 63));
      for (int l = 0; l < kLanes; ++l) tables->sums[l][entry / 16][entry % 16] = uint8_t(steps[l]);
    }
  }
}

void multiply_signs(const uint8_t* panel, int columns, const uint8_t* made, const float* sizes, float* out) {
  const SignTables* tables = reinterpret_cast<const SignTables*>(made);
  Floats totals[4] = {};
  float middle = 0;
  for (int chunk = sign_chunks(columns); chunk > 0; --chunk, ++tables) {
    Shorts both{}, odd{};
    unroll<kLanes>([&](auto l) MTP_LAMBDA {
      if (l.value * kBytes % 64 == 0) prefetch(panel + kPrefetchBytes);
      const Codes index = nibbles(load<Bytes>(panel));
      const Shorts sums = (Shorts)(shuffle(load_pieces<0>(tables->sums[l.value][0]), index.low) +
                                   shuffle(load_pieces<0>(tables->sums[l.value][1]), index.high));
      both += sums, odd += sums >> 8, panel += kBytes;
    });
    const Words even_pairs = (Words)(both - (odd << 8)), odd_pairs = (Words)odd;
    const Words by_byte[4] = {even_pairs & 0xffff, odd_pairs & 0xffff, even_pairs >> 16, odd_pairs >> 16};
    unroll<4>([&](auto v) MTP_LAMBDA {
      totals[v.value] =
          fma(__builtin_convertvector((Ints)by_byte[v.value], Floats), splat(tables->step), totals[v.value]);
    });
    middle += 2 * 63 * kLanes * tables->step;
  }
  unroll<4>([&](auto v) MTP_LAMBDA {
    store(out + v.value * kLanes, (totals[v.value] - middle) * load<Floats>(sizes + v.value * kLanes));
  });
}
