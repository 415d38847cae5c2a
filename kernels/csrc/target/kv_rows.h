// Unpacks rows of a quantized KV cache. A row is one head's key or value, in blocks of 32.
//
//     q8_0, q4_0   GGUF's blocks, each with an FP16 scale
//     turbo4       one FP16 scale; then per block, nibbles in q4_0's order: a sign over 3 bits of level
//     turbo3       one FP16 scale; then per block, 32 levels of 2 bits and 32 signs
#pragma once

MTP_INLINE Floats signed_by(Floats x, Words top_bit) { return (Floats)((Words)x ^ (top_bit & 0x80000000)); }

template <KvType Type>
void unpack_rows_as(const uint8_t* p, int rows, int size, float* out, int out_stride) {
  constexpr bool kTurbo = Type >= KvType::Turbo4;
  constexpr int kBlockBytes = Type == KvType::Q8_0 ? 34 : Type == KvType::Q4_0 ? 18 : Type == KvType::Turbo4 ? 16 : 12;
  const Words lane = constant<Words, uint32_t>([](int i) { return i; });
  alignas(64) float levels[16];
  for (int row = 0; row < rows; ++row, out += out_stride) {
    if constexpr (kTurbo) {
      const float* unit = Type == KvType::Turbo4 ? kTurbo4Levels : kTurbo3Levels;
      const float scale = read_f16(p);
      unroll<8, kLanes>([&](auto at) MTP_LAMBDA { store(levels + at.value, load<Floats>(unit + at.value) * scale); });
      p += 2;
    }
    for (int first = 0; first < size; first += kKvBlock, p += kBlockBytes) {
      prefetch(p + kPrefetchBytes);
      const float scale = kTurbo ? 0 : read_f16(p);
      unroll<kKvBlock, kLanes>([&](auto index) MTP_LAMBDA {
        constexpr int at = decltype(index)::value;
        Floats x;
        if constexpr (Type == KvType::Q8_0) {
          x = load_int8(p + 2 + at) * scale;
        } else if constexpr (Type == KvType::Q4_0) {
          x = __builtin_convertvector((Ints)(load_bytes(p + 2 + at % 16) >> at / 16 * 4 & 15) - 8, Floats) * scale;
        } else if constexpr (Type == KvType::Turbo4) {
          const Words codes = load_bytes(p + at % 16) >> at / 16 * 4;
          x = signed_by(look_up(levels, (Ints)(codes & 7)), codes << 28);
        } else {
          const Words codes = (Words{} + load<uint32_t>(p + at / 16 * 4)) >> 2 * (lane + at % 16);
          x = signed_by(look_up(levels, (Ints)(codes & 3)), (Words{} + load<uint32_t>(p + 8)) << (31 - at - lane));
        }
        store(out + first + at, x);
      });
    }
  }
}

void unpack_kv_rows(KvType type, const uint8_t* p, int rows, int size, float* out, int out_stride) {
  if (type == KvType::Q8_0) return unpack_rows_as<KvType::Q8_0>(p, rows, size, out, out_stride);
  if (type == KvType::Q4_0) return unpack_rows_as<KvType::Q4_0>(p, rows, size, out, out_stride);
  if (type == KvType::Turbo4) return unpack_rows_as<KvType::Turbo4>(p, rows, size, out, out_stride);
  unpack_rows_as<KvType::Turbo3>(p, rows, size, out, out_stride);
}
