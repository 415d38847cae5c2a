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
    if (tasks <= 1 || threads_ == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    dispatch(tasks, &body,
             [](const void* b, int64_t task, int thread) { (*static_cast<const Body*>(b))(task, thread); });
  }

 private:
  using Call = void (*)(const void*, int64_t, int);
  struct alignas(128) Share {
    std::atomic<int64_t> left{0};  // a task is claimed by taking this from a positive value
    int64_t end = 0;
  };
  struct Sleepers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> workers;
  };

  void dispatch(int64_t tasks, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int threads_;
  const int process_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Sleepers> sleepers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> generation_{0};
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace mtp
