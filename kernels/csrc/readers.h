// Threads that read parts of files into memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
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

// Reads are begun by their turns, lowest first. Those of turn 0 are urgent. Any other waits until less than
// `spare_bytes` is in flight, so that it delays an urgent one little. All of them end before it is destroyed.
class Readers {
 public:
  using Readings = std::vector<std::shared_ptr<Reading>>;

  Readers(int threads, int64_t spare_bytes);
  ~Readers();
  // It drops what has not begun of `after`, and waits for the rest.
  std::shared_ptr<Reading> start(const std::vector<Read>& reads, const Readings& after, uint64_t turn);
  // Makes it urgent.
  void hurry(const Reading& reading);
  // Ends it without the reads that have not begun, and returns their bytes.
  int64_t drop(const Reading& reading);

 private:
  struct Job {
    Read read;
    std::shared_ptr<Reading> reading;
    Readings after;
  };

  bool can_begin() const;
  void wake_next(std::unique_lock<std::mutex>& lock);
  std::vector<Job> take(const Reading& reading);
  void work();
  void stop();

  const int64_t spare_bytes_;
  int64_t in_flight_ = 0;  // bytes
  std::mutex mutex_;
  std::condition_variable wake_;
  std::multimap<uint64_t, Job> jobs_;  // by turn
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace mtp
