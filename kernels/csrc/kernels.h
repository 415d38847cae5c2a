// The border between the engine, compiled once, and the kernels, compiled per instruction set.
// Only plain data crosses it: an inline function here could be linked from a unit that uses
// instructions this CPU lacks.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace mtp {

// The first three are also the float types of activations, scales and the KV cache.
enum class Encoding {
  F32,
  F16,
  BF16,
  Affine2,
  Affine3,
  Affine4,
  Affine5,
  Affine6,
  Affine8,
  Q4_0,
  Q8_0,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_XS,
  Q4_1,
  Q5_0,
  Q5_1,
  IQ4_NL,
  MXFP4,
  Q2_K,
  Q3_K,
  IQ2_XXS,
  IQ2_XS,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
};

constexpr int kMaxPackedColumns = 65536;
constexpr int kStateTile = 32;  // value columns of a GDN state that are updated together
constexpr int kValueTile = 64;  // attention values are padded to a multiple of this

enum class KvType { Float, Q8_0, Q4_0, Turbo4, Turbo3 };
constexpr int kKvBlock = 32;
constexpr int kKvPage = 256;   // positions
constexpr int kKeyGroup = 16;  // keys in GGUF's blocks are stored this many side by side; see target/packed_attention.h
// The positive halves of the Lloyd-Max codebooks for a unit normal, padded to the widest vector.
constexpr float kTurbo3Levels[16] = {0.2451f, 0.7560f, 1.3439f, 2.1519f};
constexpr float kTurbo4Levels[16] = {0.1284f, 0.3880f, 0.6568f, 0.9423f, 1.2562f, 1.6180f, 2.0690f, 2.7326f};

// A view of [rows, columns] weights. Nothing need be aligned.
struct Matrix {
  Encoding encoding;
  int64_t rows;
  int columns;
  const uint8_t* data;
  int64_t row_bytes;
  const uint8_t* scales;  // affine only, as are the rest: [rows, columns / group]
  const uint8_t* biases;
  Encoding scale_type;
  int group;
  const uint8_t* grid;  // the IQ2 and IQ3 types' codebook
};

// One token's effect on a GDN state tile: S = decay * S + key (x) delta.
struct Update {
  const float* key;
  const float* delta;
  float decay;
};

// 32 values of a query, quantized to meet packed keys.
struct QueryBlock {
  uint8_t codes[kKvBlock];
  float scale;
  int32_t zero;  // the codes' sum, times minus the keys' code for zero
};

// Memory that will be read next, for a kernel to ask for a little at a time while it works.
struct Coming {
  const void* data;
  int64_t bytes;
};

// Whether this CPU reads memory fastest when it is asked far ahead, into its L2 cache, as AMD's do.
extern const bool kFetchesFar;

struct Kernels {
  const char* name;

  // Quantizes a row of activations to 8 bits per 32, in the order that `w`'s codes unpack in.
  size_t (*quantized_bytes)(int columns);
  void (*quantize)(const Matrix& w, const float* x, uint8_t* out);

  // out[i][r] = w[r] . x[i] for begin <= r < end. Each sum's order depends on `columns` alone.
  void (*multiply_quantized)(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                             int count);
  void (*multiply_floats)(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                          int count);
  // For BF16 weights, and inputs that `narrow` made BF16. Null unless the target has instructions for that.
  void (*multiply_bf16)(const Matrix& w, int64_t begin, int64_t end, const void* const* x, float* const* out,
                        int count);
  void (*decode_row)(const Matrix& w, int64_t row, float* out);

  // A one-bit copy of a matrix, in panels of rows; see target/sign_products.h.
  int sign_panel_rows;
  size_t (*sign_panel_bytes)(int columns);
  size_t (*sign_tables_bytes)(int columns);
  float (*pack_signs)(const float* x, int columns, int row, uint8_t* panel);
  void (*make_sign_tables)(const float* x, int columns, uint8_t* out);
  void (*multiply_signs)(const uint8_t* panel, int columns, const uint8_t* tables, const float* sizes, float* out);

  void (*round)(Encoding type, float* x, int64_t n);
  void (*narrow)(Encoding type, const float* x, void* out, int n);
  // out = x * gamma / sqrt(sum(x^2) * weight + eps); a null gamma is all ones.
  void (*normalize)(const float* x, const float* gamma, float weight, float eps, float* out, int n);
  // out = (x - mean) * gamma / sqrt(variance + eps) + beta
  void (*layer_norm)(const float* x, const float* gamma, const float* beta, float eps, float* out, int n);
  void (*gelu)(const float* x, bool exact, float* out, int n);            // if not exact, its tanh form
  void (*gelu_gate)(const float* gate, float* x, int n);                  // x *= gelu(gate), in its tanh form
  void (*silu_gate)(const float* gate, float* x, int n);                  // x *= silu(gate)
  void (*sigmoid_gate)(const float* gate, float* x, int n);               // x *= sigmoid(gate)
  void (*blend)(float keep, float* x, float add, const float* y, int n);  // x = keep * x + add * y
  float (*dot)(const float* x, const float* y, int n);
  // x = exp(x - max); returns the sum, and the max in `top`.
  float (*exponentiate)(float* x, int n, float* top);
  int (*argmax)(const float* x, int n);  // the first of the largest; -1 if any is not finite

  // out = silu(sum over taps of weight[tap] * x[tap]), for n channels from `first`. Taps' weights are `stride` apart.
  void (*convolve)(const float* const* x, const float* weight, int64_t stride, int taps, int64_t first, float* out,
                   int n);
  // Over one [keys, kStateTile] tile: applies `count` updates to `from` in one sweep, and if there are any, writes the
  // result to `to`. With a `key`, also reads it: recalled = S^T key, queried = S^T query.
  void (*advance_tile)(const float* from, float* to, int keys, const Update* updates, int count, const float* key,
                       const float* query, float* recalled, float* queried, Coming coming);
  // out[h] += sum over t < count of weights[h][t] * values[t], for each of `heads`.
  void (*mix_values)(const Matrix& values, int count, const float* weights, int weight_stride, float* out,
                     int out_stride, int heads);
  void (*unpack_kv_rows)(KvType type, const uint8_t* packed, int rows, int size, float* out, int out_stride);

  // Attention in integers, on a cache in GGUF's blocks. Rows of scores and of weights are kKvPage apart.
  void (*quantize_query)(KvType type, const float* x, int size, QueryBlock* out);
  void (*score_packed)(KvType type, const uint8_t* keys, int groups, int size, const void* const* queries, int count,
                       float* scores, Coming coming);
  // out[h] = sum over t < count of weights[h][t] * rows[t], in any order, for weights from 0 to 1.
  void (*mix_packed)(KvType type, const uint8_t* const* rows, int count, int size, const float* weights, float* out,
                     int out_stride, int heads, Coming coming);

  void (*softmax_weights)(const float* logits, int n, float scale, float* out);
  void (*hashed_uniforms)(const int32_t* ids, int n, uint32_t first_key, uint32_t second_key, float* out);
  float (*nucleus_floor)(const float* weights, int n, double share);

  uint64_t (*read_all)(const uint8_t* data, size_t bytes);  // for measuring bandwidth
};

}  // namespace mtp
