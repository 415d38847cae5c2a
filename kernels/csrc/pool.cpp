#include "pool.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace mtp {
namespace {

// Longer than the gap between two operations of a forward pass; an idle pool sleeps after it.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// One turn of a busy wait. It gives way now and then, in case there are more threads than cores.
void relax(int turn) {
  if (turn % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : threads_(threads), process_(getpid()), shares_(new Share[threads]), sleepers_(new Sleepers) {
  try {
    for (int thread = 1; thread < threads; ++thread) sleepers_->workers.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  if (getpid() != process_) {  // a forked child has no workers to join; its caller does every task
    (void)sleepers_.release();
    return;
  }
  {
    std::lock_guard lock(sleepers_->mutex);
    stopping_ = true;
    ++generation_;
  }
  sleepers_->wake.notify_all();
  for (std::thread& worker : sleepers_->workers) worker.join();
}

void Pool::dispatch(int64_t tasks, int most, const void* body, Call call) {
  body_ = body;
  call_ = call;
  most_.store(most, std::memory_order_relaxed);
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    shares_[thread].end = tasks * (thread + 1) / threads_;
    shares_[thread].left.store(shares_[thread].end - tasks * thread / threads_, std::memory_order_release);
  }
  ++generation_;
  if (asleep_ > 0 && getpid() == process_) {
    std::lock_guard lock(sleepers_->mutex);
    sleepers_->wake.notify_all();
  }
  drain(0);
  for (int turn = 0; unfinished_.load(std::memory_order_acquire) > 0; ++turn) relax(turn);
}

void Pool::drain(int thread) {
  int64_t done = 0;
  for (int step = 0; step < threads_; ++step) {
    Share& share = shares_[(thread + step) % threads_];
    for (int64_t seen; (seen = share.left.load(std::memory_order_relaxed)) > 0;) {
      const int64_t wanted = std::clamp<int64_t>(seen / 3, 1, most_.load(std::memory_order_relaxed));
      const int64_t left = share.left.fetch_sub(wanted, std::memory_order_acquire), taken = std::min(left, wanted);
      if (left <= 0) break;
      call_(body_, share.end - left, share.end - left + taken, thread);
      done += taken;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::work(int thread) {
  for (uint64_t seen = 0;;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int turn = 0; generation_ == seen; ++turn) {
      relax(turn);
      if (turn % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(sleepers_->mutex);
        ++asleep_;
        sleepers_->wake.wait(lock, [&] { return generation_ != seen; });
        --asleep_;
      }
    }
    seen = generation_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace mtp
