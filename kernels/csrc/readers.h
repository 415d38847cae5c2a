// Threads that read parts of files into memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace mtp {

// `room` bytes of a file, which may reach past its end. The first `needed` may not.
struct Read {
  int descriptor;
  int64_t start, needed, room;
  uint8_t* into;
};

// The progress of reads that were started together.
class Reading {
 public:
  static constexpr int kTooShort = -1;
  struct Failure {
    int descriptor = 0, error = 0;  // an errno or kTooShort; 0 if no read failed
  };

  explicit Reading(size_t reads) : left_(reads) {}
  bool done() const { return left_ == 0; }
  bool wait(std::chrono::milliseconds most);
  void wait();
  void finish_one(Failure failure);
  Failure failure() const { return done() ? failure_ : Failure{}; }

 private:
  std::atomic<size_t> left_;
  Failure failure_;
  std::mutex mutex_;
  std::condition_variable ended_;
};

// Reads are begun in the order in which they were given. All of them end before it is destroyed.
class Readers {
 public:
  using Readings = std::vector<std::shared_ptr<Reading>>;

  explicit Readers(int threads);
  ~Readers();
  // None of them begins until `after`, which must be of these same readers, have ended.
  std::shared_ptr<Reading> start(const std::vector<Read>& reads, const Readings& after);

 private:
  struct Job {
    Read read;
    std::shared_ptr<Reading> reading;
    Readings after;
  };

  void work();
  void stop();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> jobs_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace mtp
