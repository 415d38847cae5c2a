#include "kv_format.h"

#include <cmath>

#include "encodings.h"

namespace mtp {
namespace {

// The orthonormal Walsh-Hadamard transform, over runs of the largest power of two that divides n.
void hadamard(float* x, int n) {
  const int run = n & -n;
  for (int half = 1; half < run; half *= 2) {
    for (int start = 0; start < n; start += 2 * half) {
      for (int i = start; i < start + half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = a + b, x[i + half] = a - b;
      }
    }
  }
  const float scale = 1 / std::sqrt(float(run));
  for (int i = 0; i < n; ++i) x[i] *= scale;
}

// The first value of the largest size, or a NaN if there is one, so that the scale carries it on.
float extreme(const float* x) {
  float found = 0;
  for (int i = 0; i < kKvBlock; ++i) found = std::abs(x[i]) > std::abs(found) || std::isnan(x[i]) ? x[i] : found;
  return found;
}

int code(float x, float least, float most) { return int(x > least ? std::min(x, most) : least); }

}  // namespace

KvFormat::KvFormat(std::string_view name, int size, bool of_keys) : size_(size) {
  const int blocks = size / kKvBlock;
  if (name == "q8_0") {
    type_ = KvType::Q8_0, row_bytes_ = 34 * blocks;
  } else if (name == "q4_0" || name == "q4_0r") {
    type_ = KvType::Q4_0, row_bytes_ = 18 * blocks;
  } else if (name == "turbo4") {
    type_ = KvType::Turbo4, row_bytes_ = 2 + 16 * blocks;
  } else if (name == "turbo3") {
    type_ = KvType::Turbo3, row_bytes_ = 2 + 12 * blocks;
  } else {
    float_type_ = float_type_named(name), row_bytes_ = round_up(size, kValueTile) * float_bytes(float_type_);
  }
  in_groups_ = of_keys && is_gguf();
  require(type_ == KvType::Float || size % kKvBlock == 0, "a packed cache needs a head size that 32 divides");
  for (uint32_t i = 1; (type_ >= KvType::Turbo4 || name == "q4_0r") && i <= uint32_t(size); ++i) {
    const uint32_t mixed = i * 0x9e3779b1;
    signs_.push_back(((mixed ^ mixed >> 15) * 0x85ebca6b) >> 31 ? -1 : 1);
  }
}

void KvFormat::rotate(float* x) const {
  if (signs_.empty()) return;
  for (int i = 0; i < size_; ++i) x[i] *= signs_[i];
  hadamard(x, size_);
}

void KvFormat::rotate_back(float* x) const {
  if (signs_.empty()) return;
  hadamard(x, size_);
  for (int i = 0; i < size_; ++i) x[i] *= signs_[i];
}

// Calls body(place in a GGUF block, place in the page's rows, bytes) for the pieces of that block of row `at`.
template <class Body>
void KvFormat::for_pieces(int block, int at, const Body& body) const {
  if (!in_groups_) return (void)body(0, at * row_bytes_ + block * block_bytes(), block_bytes());
  const int lane = at % kKeyGroup;
  const int64_t start = (at - lane) * row_bytes_ + block * kKeyGroup * block_bytes();
  body(0, start + 2 * lane, 2);
  for (int word = 2; word < block_bytes(); word += 4) body(word, start + word * kKeyGroup + 4 * lane, 4);
}

void KvFormat::store(const Kernels& kernels, float* x, uint8_t* rows, int at) const {
  if (type_ == KvType::Float) return kernels.narrow(float_type_, x, rows + at * row_bytes_, size_);
  rotate(x);
  if (type_ >= KvType::Turbo4) return store_turbo(kernels, x, rows + at * row_bytes_);
  const bool bytes = type_ == KvType::Q8_0;
  for (int block = 0; block < size_ / kKvBlock; ++block, x += kKvBlock) {
    const float scale = bytes ? std::abs(extreme(x)) / 127 : extreme(x) / -8, inverse = scale ? 1 / scale : 0;
    uint8_t made[2 + kKvBlock];
    kernels.narrow(Encoding::F16, &scale, made, 1);
    for (int i = 0; bytes && i < 32; ++i) made[2 + i] = uint8_t(code(std::round(x[i] * inverse), -127, 127));
    for (int i = 0; !bytes && i < 16; ++i) {
      made[2 + i] = uint8_t(code(x[i] * inverse + 8.5f, 0, 15) | code(x[i + 16] * inverse + 8.5f, 0, 15) << 4);
    }
    for_pieces(block, at, [&](int own, int64_t place, int count) { std::memcpy(rows + place, made + own, count); });
  }
}

void KvFormat::copy(const uint8_t* from_rows, int from, uint8_t* to_rows, int to) const {
  if (!in_groups_) return (void)std::memcpy(to_rows + to * row_bytes_, from_rows + from * row_bytes_, row_bytes_);
  for (int block = 0; block < size_ / kKvBlock; ++block) {
    uint8_t held[2 + kKvBlock];
    for_pieces(block, from, [&](int own, int64_t at, int count) { std::memcpy(held + own, from_rows + at, count); });
    for_pieces(block, to, [&](int own, int64_t at, int count) { std::memcpy(to_rows + at, held + own, count); });
  }
}

void KvFormat::unpack(const Kernels& kernels, const uint8_t* rows, int at, int count, float* out,
                      int out_stride) const {
  if (!in_groups_) return kernels.unpack_kv_rows(type_, rows + at * row_bytes_, count, size_, out, out_stride);
  uint8_t held[kKeyGroup * (2 + kKvBlock)];
  for (int first = 0; first < count; first += kKeyGroup) {
    const int some = std::min(kKeyGroup, count - first);
    for (int block = 0; block < size_ / kKvBlock; ++block) {
      for (int row = 0; row < some; ++row) {
        for_pieces(block, at + first + row, [&](int own, int64_t place, int bytes) {
          std::memcpy(held + row * block_bytes() + own, rows + place, bytes);
        });
      }
      kernels.unpack_kv_rows(type_, held, some, kKvBlock, out + first * out_stride + block * kKvBlock, out_stride);
    }
  }
}

void KvFormat::store_turbo(const Kernels& kernels, const float* x, uint8_t* row) const {
  const bool four = type_ == KvType::Turbo4;
  const float* levels = four ? kTurbo4Levels : kTurbo3Levels;
  const float energy = kernels.dot(x, x, size_), spread = std::sqrt(energy / size_);
  float kept = 0;
  std::memset(row, 0, row_bytes_);
  for (int i = 0; i < size_; ++i) {
    int level = 0;
    for (int above = 1; above < (four ? 8 : 4); ++above) {
      level += std::abs(x[i]) > spread * (0.5f * (levels[above - 1] + levels[above]));
    }
    kept += levels[level] * levels[level];
    uint8_t* block = row + 2 + i / kKvBlock * (four ? 16 : 12);
    const int at = i % kKvBlock, negative = x[i] < 0;
    if (four) {
      block[at % 16] |= (level | negative << 3) << at / 16 * 4;
    } else {
      block[at / 4] |= level << at % 4 * 2;
      block[8 + at / 8] |= negative << at % 8;
    }
  }
  const float scale = std::sqrt(energy / kept);  // the vector keeps its length
  kernels.narrow(Encoding::F16, &scale, row, 1);
}

}  // namespace mtp
