#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>
#include <vector>

namespace mtp {

constexpr std::align_val_t kAlignment{64};

struct AlignedDelete {
  void operator()(void* p) const { ::operator delete(p, kAlignment); }
};

template <class T>
using Buffer = std::unique_ptr<T[], AlignedDelete>;

template <class T>
Buffer<T> allocate(size_t count) {
  return Buffer<T>(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
}

template <class T>
Buffer<T> allocate_zeros(size_t count) {
  Buffer<T> buffer = allocate<T>(count);
  std::memset(buffer.get(), 0, count * sizeof(T));
  return buffer;
}

// Zeros that outlive many operations. In the heap, they would pin the gaps that temporary arrays leave between them.
inline std::shared_ptr<uint8_t[]> allocate_lasting(size_t bytes) {
#ifndef __SANITIZE_ADDRESS__
  void* mapped =
      bytes < 65536 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped != MAP_FAILED) return {static_cast<uint8_t*>(mapped), [bytes](uint8_t* p) { munmap(p, bytes); }};
#endif
  return allocate_zeros<uint8_t>(bytes);
}

// Starts to bring values into the cache, where the processor cannot foresee that they are wanted.
template <class T>
void ask_for(const T* values, size_t count) {
  for (size_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(values + at, 0, 2);
}

constexpr int64_t ceil_div(int64_t n, int64_t by) { return (n + by - 1) / by; }
constexpr int64_t round_up(int64_t n, int64_t to) { return ceil_div(n, to) * to; }

// Working memory for one operation. It is kept between operations, so that none page-faults.
class Arena {
 public:
  template <class T>
  T* take(size_t count) {
    const size_t bytes = round_up(count * sizeof(T), 64);
    wanted_ += bytes;
#ifndef __SANITIZE_ADDRESS__  // separate blocks let the sanitizer see an overrun
    if (wanted_ <= size_) return reinterpret_cast<T*>(block_.get() + wanted_ - bytes);
#endif
    return reinterpret_cast<T*>(overflow_.emplace_back(allocate<uint8_t>(bytes)).get());
  }

  void reset() {
    const size_t wanted = std::exchange(wanted_, 0);
    overflow_.clear();
    if (wanted > size_) {
      block_ = allocate<uint8_t>(wanted + wanted / 4);
      size_ = wanted + wanted / 4;
    }
  }

 private:
  Buffer<uint8_t> block_;
  std::vector<Buffer<uint8_t>> overflow_;
  size_t size_ = 0, wanted_ = 0;
};

}  // namespace mtp
