// How NumPy's arrays reach the engine, and its results reach Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../encodings.h"
#include "../operations.h"

namespace nb = nanobind;

namespace mtp {

using Rows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Raw = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;  // [matrices, rows, bytes]
using Span = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::numpy, float>;

template <class T = float>
nb::ndarray<nb::numpy, T> make_array(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (size_t size : shape) count *= size;
  Buffer<T> buffer = allocate<T>(count);
  nb::capsule owner(buffer.get(), [](void* p) noexcept { AlignedDelete{}(p); });
  return {buffer.release(), shape, owner};
}

// No operation writes to its inputs.
inline Activations view(const Rows& x) { return {const_cast<float*>(x.data()), x.shape(0), x.shape(1)}; }
inline Input input(const Rows& x) { return view(x).input(); }
inline const float* shaped(const Rows& x, size_t rows, size_t columns) { return view(x).shaped(rows, columns); }

inline std::vector<float> copied(const Row& x, size_t size) {
  require(x.shape(0) == size, "a vector has the wrong length");
  return {x.data(), x.data() + size};
}

inline Output to_python(const Activations& x) {
  using Owner = std::shared_ptr<float[]>;
  return {x.data, {x.rows, x.columns}, nb::capsule(new Owner(x.owner), [](void* p) noexcept {
            delete static_cast<Owner*>(p);
          })};
}

inline std::vector<Output> to_python(const std::vector<Activations>& arrays) {
  std::vector<Output> outs;
  for (const Activations& x : arrays) outs.push_back(to_python(x));
  return outs;
}

// Releases the GIL, then has the engine to itself.
struct Exclusive {
  explicit Exclusive(Engine& engine) : lock(engine.busy) {}
  nb::gil_scoped_release unlocked;
  std::lock_guard<std::mutex> lock;
};

struct Operation : Exclusive, Timed {
  explicit Operation(Engine& engine) : Exclusive(engine), Timed(engine) {}
};

// Matrices of one shape (a weight, or a layer's experts), and the arrays that they point into.
struct Stack {
  std::vector<Matrix> matrices;
  std::vector<Raw> owners;

  void append(const std::string& encoding, size_t columns, const Raw& data, const std::optional<Raw>& scales,
              const std::optional<Raw>& biases, const std::string& scale_type, int group,
              const std::optional<Raw>& grid) {
    const EncodingInfo& info = encoding_named(encoding);
    const size_t count = checked(data.shape(0)), rows = checked(data.shape(1));
    auto expect = [&](const std::optional<Raw>& array, size_t row_bytes) {
      require(array && array->shape(0) == count && array->shape(1) == rows && array->shape(2) == row_bytes,
              "a weight's arrays do not match its shape");
      require(array->stride(2) == 1 && (rows == 1 || array->stride(1) == int64_t(row_bytes)),
              "a weight's rows must be contiguous");
      owners.push_back(*array);
    };
    Matrix m{};
    m.encoding = info.encoding;
    m.rows = rows;
    m.columns = checked(columns, is_float(m.encoding) ? kMaxSize : kMaxPackedColumns);
    m.row_bytes = columns / info.block_weights * info.block_bytes;
    require(columns % info.block_weights == 0, "a row is not a whole number of blocks");
    require(matrices.empty() || (matrices[0].rows == m.rows && matrices[0].columns == m.columns),
            "experts differ in shape");
    expect(data, m.row_bytes);
    if (is_affine(m.encoding)) {
      require((group == 32 || group == 64 || group == 128) && columns % group == 0,
              "the group size must be 32, 64 or 128");
      m.group = group;
      m.scale_type = float_type_named(scale_type);
      expect(scales, columns / group * float_bytes(m.scale_type));
      expect(biases, columns / group * float_bytes(m.scale_type));
    }
    if (info.grid_bytes) {
      require(grid && grid->size() == size_t(info.grid_bytes) && grid->shape(2) == grid->size() && grid->stride(2) == 1,
              "this encoding needs its codebook");
      m.grid = owners.emplace_back(*grid).data();
    }
    for (int64_t i = 0; i < int64_t(count); ++i) {
      m.data = data.data() + i * data.stride(0);
      if (m.group) m.scales = scales->data() + i * scales->stride(0), m.biases = biases->data() + i * biases->stride(0);
      matrices.push_back(m);
    }
  }

  const Matrix& only() const {
    require(matrices.size() == 1, "expected one matrix");
    return matrices[0];
  }
};

void bind_operations(nb::module_& m, nb::class_<Engine>& engine);

}  // namespace mtp
