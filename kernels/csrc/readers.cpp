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

Readers::Readers(int threads) {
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

std::shared_ptr<Reading> Readers::start(const std::vector<Read>& reads, const Readings& after) {
  auto reading = std::make_shared<Reading>(reads.size());
  {
    std::lock_guard lock(mutex_);
    for (const Read& read : reads) jobs_.push_back({read, reading, after});
  }
  for (size_t woken = 0; woken < reads.size(); ++woken) wake_.notify_one();
  return reading;
}

void Readers::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    for (const auto& earlier : job.after) earlier->wait();
    job.reading->finish_one({job.read.descriptor, fill(job.read)});
  }
}

}  // namespace mtp
