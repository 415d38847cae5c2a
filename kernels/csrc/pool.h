#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace mtp {

// Persistent worker threads. Each takes a contiguous share of the tasks, which keeps its reads
// sequential, and then helps with the others' shares. The caller waits for tasks, not for workers,
// so a thread that the system has descheduled delays nothing that it has not begun.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks). One call at a time; body must not throw.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    run_ranges(tasks, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < end; ++task) body(task, thread);
    });
  }

  // The same with body(begin, end, thread), for about `most` tasks at a time. Ranges shrink as a share runs out, so
  // that the threads end together.
  template <class Body>
  void run_ranges(int64_t tasks, int most, const Body& body) {
    if (tasks <= 1 || threads_ == 1) return body(0, tasks, 0);
    dispatch(tasks, most, &body, [](const void* b, int64_t begin, int64_t end, int thread) {
      (*static_cast<const Body*>(b))(begin, end, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int64_t, int64_t, int);
  struct alignas(128) Share {
    std::atomic<int64_t> left{0};  // tasks are claimed by taking this from a positive value
    int64_t end = 0;
  };
  struct Sleepers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> workers;
  };

  void dispatch(int64_t tasks, int most, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int threads_;
  const int process_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Sleepers> sleepers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> most_{1};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> generation_{0};
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace mtp
