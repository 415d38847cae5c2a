// Vector types of kBytes bytes. A vector is made of 16-byte pieces, and byte shuffles stay inside
// a piece, so that one unpacking routine serves every width.
#pragma once

#define MTP_INLINE inline __attribute__((always_inline))
#define MTP_LAMBDA __attribute__((always_inline))

constexpr int kLanes = kBytes / 4;
constexpr int kPieces = kBytes / 16;

typedef float Floats __attribute__((vector_size(kBytes)));
typedef int32_t Ints __attribute__((vector_size(kBytes)));
typedef uint32_t Words __attribute__((vector_size(kBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kBytes)));
typedef uint64_t Longs __attribute__((vector_size(kBytes)));
typedef uint8_t Bytes __attribute__((vector_size(kBytes)));

template <class T>
MTP_INLINE T load(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

template <class T>
MTP_INLINE void store(void* p, T value) {
  __builtin_memcpy(p, &value, sizeof value);
}

MTP_INLINE Floats splat(float x) { return x - Floats{}; }

template <int N>
struct Index {
  static constexpr int value = N;
};

// Calls body(Index<0>), body(Index<Step>), ... below End, so that arrays stay in registers.
template <int End, int Step = 1, int At = 0, class Body>
MTP_INLINE void unroll(Body&& body) {
  if constexpr (At < End) {
    body(Index<At>{});
    unroll<End, Step, At + Step>(body);
  }
}

// The vector whose element i is element(i), computed while compiling.
template <class Vector, class Element, class Function>
MTP_INLINE Vector constant(Function element) {
  struct Table {
    Element values[kBytes / sizeof(Element)];
  };
  constexpr Table table = [](Function f) {
    Table t{};
    for (int i = 0; i < int(kBytes / sizeof(Element)); ++i) t.values[i] = Element(f(i));
    return t;
  }(Function{});
  (void)element;
  return __builtin_bit_cast(Vector, table);
}
