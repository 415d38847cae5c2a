// `Readers`, for Python. mtp_kernels/readers.py has their contract.
#include "../readers.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <stdexcept>

namespace nb = nanobind;

namespace mtp {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using GivenRead = std::tuple<int, int64_t, int64_t, int64_t, int64_t>;

// A forked process has none of the threads, and perhaps a lock that one of them held, so it must touch neither.
struct OwnedReaders {
  OwnedReaders(int threads, int64_t spare_bytes) : readers(std::make_unique<Readers>(threads, spare_bytes)) {}
  ~OwnedReaders() {
    if (process != getpid()) (void)readers.release();
  }
  std::unique_ptr<Readers> readers;
  const int process = getpid();
};

// Keeps the buffer until the reads into it have ended.
struct HeldReading {
  explicit HeldReading(const Bytes& buffer) : buffer(buffer) {}
  ~HeldReading() {
    if (process != getpid()) {
      new std::shared_ptr<Reading>(reading);  // never destroyed, as a thread of the parent may have been waiting on it
    } else if (reading) {
      reading->wait();
    }
  }
  Bytes buffer;
  std::shared_ptr<Reading> reading;
  const int process = getpid();
};

HeldReading* start(OwnedReaders& self, const Bytes& buffer, const std::vector<GivenRead>& given,
                   const std::vector<const HeldReading*>& after, uint64_t turn) {
  std::vector<Read> reads;
  for (const auto& [descriptor, start, needed, at, room] : given) {
    if (start < 0 || at < 0 || needed < 0 || needed > room || room > int64_t(buffer.size()) - at)
      throw std::invalid_argument("a read does not fit its buffer");
    reads.push_back({descriptor, start, needed, room, buffer.data() + at});
  }
  Readers::Readings earlier;
  for (const HeldReading* each : after) {
    if (!each) throw std::invalid_argument("expected a reading");
    earlier.push_back(each->reading);
  }
  auto held = std::make_unique<HeldReading>(buffer);
  held->reading = self.readers->start(reads, earlier, turn);
  return held.release();
}

void wait(const HeldReading& self) {
  while (!self.reading->done()) {
    {
      nb::gil_scoped_release unlocked;
      self.reading->wait(std::chrono::milliseconds(100));
    }
    if (PyErr_CheckSignals()) throw nb::python_error();
  }
}

std::optional<std::pair<int, int>> failure(const HeldReading& self) {
  const auto [descriptor, error] = self.reading->failure();
  return error ? std::optional(std::pair(descriptor, error)) : std::nullopt;
}

}  // namespace

void bind_readers(nb::module_& m) {
  nb::class_<HeldReading>(m, "Reading")
      .def("done", [](const HeldReading& self) { return self.reading->done(); })
      .def("wait", wait)
      .def("failure", failure);
  nb::class_<OwnedReaders>(m, "Readers")
      .def(nb::init<int, int64_t>())
      .def("start", start, nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg(), nb::rv_policy::take_ownership)
      .def("hurry", [](OwnedReaders& self, const HeldReading& held) { self.readers->hurry(*held.reading); })
      .def("drop", [](OwnedReaders& self, const HeldReading& held) { return self.readers->drop(*held.reading); });
}

}  // namespace mtp
