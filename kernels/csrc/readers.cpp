#include "readers.h"

#include <unistd.h>

#include <cerrno>

namespace mtp {
namespace {

int fill(const Read& read) {
  for (int64_t done = 0; done < read.needed;) {
    const ssize_t count = pread(read.descriptor, read.into + done, read.room - done, read.start + done);
    if (count == 0) return Reading::kTooShort;
    if (count > 0) done += count;
    if (count < 0 && errno != EINTR) return errno;
  }
  return 0;
}

}  // namespace

bool Reading::wait(std::chrono::milliseconds most) {
  std::unique_lock lock(mutex_);
  return ended_.wait_for(lock, most, [&] { return done(); });
}

void Reading::wait() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return done(); });
}

void Reading::finish_one(Failure failure) {
  std::unique_lock lock(mutex_);
  if (failure.error) failure_ = failure;
  if (--left_ > 0) return;
  lock.unlock();
  ended_.notify_all();
}

Readers::Readers(int threads, int64_t spare_bytes) : spare_bytes_(spare_bytes) {
  try {
    while (int(threads_.size()) < threads) threads_.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Readers::~Readers() { stop(); }

void Readers::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::shared_ptr<Reading> Readers::start(const std::vector<Read>& reads, const Readings& after, uint64_t turn) {
  for (const auto& earlier : after) drop(*earlier);
  auto reading = std::make_shared<Reading>(reads.size());
  std::unique_lock lock(mutex_);
  for (const Read& read : reads) jobs_.emplace(turn, Job{read, reading, after});
  wake_next(lock);
  return reading;
}

void Readers::hurry(const Reading& reading) {
  std::unique_lock lock(mutex_);
  for (Job& job : take(reading)) jobs_.emplace(0, std::move(job));
  wake_next(lock);
}

int64_t Readers::drop(const Reading& reading) {
  std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const Job& job : take(reading)) {
    bytes += job.read.needed;
    job.reading->finish_one({});
  }
  return bytes;
}

bool Readers::can_begin() const { return !jobs_.empty() && (jobs_.begin()->first == 0 || in_flight_ < spare_bytes_); }

// Each thread that takes a job wakes the next, which spares the caller that time.
void Readers::wake_next(std::unique_lock<std::mutex>& lock) {
  const bool is_wanted = can_begin();
  lock.unlock();
  if (is_wanted) wake_.notify_one();
}

std::vector<Readers::Job> Readers::take(const Reading& reading) {
  std::vector<Job> taken;
  for (auto at = jobs_.begin(); at != jobs_.end();) {
    if (const auto job = at++; job->second.reading.get() == &reading)
      taken.push_back(std::move(jobs_.extract(job).mapped()));
  }
  return taken;
}

void Readers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || can_begin(); });
    if (jobs_.empty()) return;
    const Job job = std::move(jobs_.extract(jobs_.begin()).mapped());
    in_flight_ += job.read.needed;
    wake_next(lock);
    for (const auto& earlier : job.after) earlier->wait();
    job.reading->finish_one({job.read.descriptor, fill(job.read)});
    lock.lock();
    in_flight_ -= job.read.needed;
  }
}

}  // namespace mtp
