#pragma once

#include <cstddef>

namespace mtp {

// Reading a mapped file that has shrunk, or whose disk fails, kills the process with SIGBUS. While
// a guard lives, such a read in its range gives zeros instead, and trips it. The owner must then
// discard whatever was computed.
class BusGuard {
 public:
  BusGuard(const void* begin, size_t bytes);
  BusGuard(const BusGuard&) = delete;
  ~BusGuard();
  bool tripped() const;

 private:
  int index_;
};

}  // namespace mtp
