#include "bus_guard.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <stdexcept>

namespace mtp {
namespace {

struct Range {
  std::atomic<uintptr_t> begin{0}, end{0};
  std::atomic<bool> tripped{false};
};

constexpr int kMostRanges = 4096;
Range ranges[kMostRanges];
std::mutex registering;
struct sigaction previous;
uintptr_t page_size;

void on_bus_error(int number, siginfo_t* info, void*) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(info->si_addr);
  for (Range& range : ranges) {
    if (at < range.begin || at >= range.end) continue;
    range.tripped = true;
    const uintptr_t page = at / page_size * page_size;  // to the end, so that one fault serves for all
    void* zeros = mmap(reinterpret_cast<void*>(page), range.end - page, PROT_READ,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (zeros != MAP_FAILED) return;
  }
  sigaction(number, &previous, nullptr);
  raise(number);
}

}  // namespace

BusGuard::BusGuard(const void* begin, size_t bytes) : index_(0) {
  std::lock_guard lock(registering);
  while (index_ < kMostRanges && ranges[index_].end) ++index_;
  if (index_ == kMostRanges) throw std::invalid_argument("too many files are guarded");
  if (!page_size) {
    page_size = sysconf(_SC_PAGESIZE);
    struct sigaction ours = {};
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &ours, &previous);
  }
  ranges[index_].tripped = false;
  ranges[index_].begin = reinterpret_cast<uintptr_t>(begin);
  ranges[index_].end = ranges[index_].begin + bytes;
}

BusGuard::~BusGuard() { ranges[index_].end = 0; }

bool BusGuard::tripped() const { return ranges[index_].tripped; }

}  // namespace mtp
