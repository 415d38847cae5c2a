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

// A running sum of byte products in each lane. Some layers keep the latest few in 16 bits.
struct Dot {
  Ints total;
  Shorts pairs;
};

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

// Hides a value from the optimizer.
template <class Vector>
MTP_INLINE void keep_in_register([[maybe_unused]] Vector& x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
}

template <int N>
struct Index {
  static constexpr int value = N;
};

// Indices<N>::All is Pack<0, 1... N - 1>.
template <int... I>
struct Pack {};
template <int N, int... I>
struct Indices : Indices<N - 1, N - 1, I...> {};
template <int... I>
struct Indices<0, I...> {
  using All = Pack<I...>;
};

template <int Step, int At, class Body, int... I>
MTP_INLINE void call_each(Body& body, Pack<I...>) {
  (body(Index<At + I * Step>{}), ...);
}

// Calls body(Index<At>), body(Index<At + Step>), ... below End, so that arrays stay in registers.
template <int End, int Step = 1, int At = 0, class Body>
MTP_INLINE void unroll(Body&& body) {
  call_each<Step, At>(body, typename Indices<(End > At ? (End - At + Step - 1) / Step : 0)>::All{});
}

// The same for a loop whose index need not be a constant. It is much quicker to compile.
#define MTP_UNROLLED _Pragma("GCC unroll 16")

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

// Eight entries of a table of 16-bit numbers.
typedef uint16_t EightShorts __attribute__((vector_size(16)));
MTP_INLINE EightShorts look_up_eight(const uint8_t* table, const uint16_t* index) {
  EightShorts found{};
  MTP_UNROLLED for (int i = 0; i < 8; ++i) {
    found[i] = load<uint16_t>(table + 2 * size_t(index[i]));
    keep_in_register(found);  // or GCC loads every index first, and runs out of registers
  }
  return found;
}
