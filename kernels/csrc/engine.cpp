#include "engine.h"

namespace mtp {
namespace {

constexpr int kManyRows = 16;  // more are a prompt's

int64_t stored_row_bytes(const Matrix& w) {
  return w.row_bytes + (w.group ? 2 * w.columns / w.group * float_bytes(w.scale_type) : 0);
}

}  // namespace

const uint8_t* Engine::converted(Input& x, const Matrix& weight, size_t stride) {
  for (const Input::Quantized& known : x.quantized) {
    if (known.encoding == weight.encoding && known.group == weight.group) return known.data;
  }
  uint8_t* data = arena.take<uint8_t>(x.rows * stride);
  const bool narrows = narrows_for(weight);
  for_rows(x.rows, narrows ? x.columns / 4 + 1 : 2 * x.columns, [&](int64_t row) {
    if (narrows) return kernels.narrow(Encoding::BF16, x.data + row * x.columns, data + row * stride, x.columns);
    kernels.quantize(weight, x.data + row * x.columns, data + row * stride);
  });
  x.quantized.push_back({weight.encoding, weight.group, data});
  return data;
}

Product Engine::product(const Matrix& weight, Input& x, float* out, int count, const int* from, const int* to) {
  require(weight.columns == x.columns, "the input's width differs from the weight's");
  size_t stride = x.columns * sizeof(float);
  const uint8_t* data = reinterpret_cast<const uint8_t*>(x.data);
  if (quantizes_for(weight)) {
    data = converted(x, weight, stride = kernels.quantized_bytes(x.columns));
  } else if (narrows_for(weight)) {  // an odd number of cache lines keeps the rows in different sets
    data = converted(x, weight, stride = round_up(2 * x.columns, 64) | 64);
  }
  const Product made{&weight, arena.take<const void*>(count), arena.take<float*>(count), count, true};
  for (int i = 0; i < count; ++i) {
    made.in[i] = data + (from ? from[i] : i) * stride;
    made.out[i] = out + (to ? to[i] : i) * weight.rows;
  }
  return made;
}

void Engine::run_rows(const Product& p, const int* rows, int count) {
  const Matrix& w = *p.weight;
  count_bytes(count * stored_row_bytes(w));
  for_rows(count, w.columns / 8 + 1, [&](int64_t i) {
    const uint8_t* next = w.data + rows[std::min<int64_t>(i + 2, count - 1)] * w.row_bytes;
    ask_for(next, w.row_bytes);
    multiplier(w)(w, rows[i], rows[i] + 1, p.in, p.out, p.count);
  });
}

void Engine::run_part(const Product& p, int64_t begin, int64_t end) const {
  multiplier (*p.weight)(*p.weight, begin, end, p.in, p.out, p.count);
  for (int row = 0; (p.bias || p.round) && row < p.count; ++row) {
    if (p.count > kManyRows && row + 4 < p.count) ask_for(p.out[row + 4] + begin, end - begin);
    if (p.bias) kernels.blend(1, p.out[row] + begin, 1, p.bias + begin, int(end - begin));
    if (p.round) round(p.out[row] + begin, end - begin);
  }
}

void Engine::run(const std::vector<Product>& products) {
  // A task is a short run of weight rows, to share them out evenly. Several are taken at once, and read faster as one.
  constexpr int kTaskBytes = 32 << 10, kTasksAtOnce = 32;
  int64_t* task_rows = arena.take<int64_t>(products.size());
  int64_t* ends = arena.take<int64_t>(products.size());
  int64_t tasks = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const Matrix& weight = *products[i].weight;
    const int64_t pieces = ceil_div(weight.rows * weight.row_bytes, kTaskBytes);
    const bool in_panels = products[i].count > kManyRows && quantizes_for(weight);
    task_rows[i] = round_up(ceil_div(weight.rows, pieces), in_panels ? 32 : 16);
    count_bytes(weight.rows * stored_row_bytes(weight));
    ends[i] = tasks += ceil_div(weight.rows, task_rows[i]);
  }
  pool.run_ranges(tasks, kTasksAtOnce, [&](int64_t task, int64_t last, int) {
    while (task < last) {
      const size_t i = std::upper_bound(ends, ends + products.size(), task) - ends;
      const Product& p = products[i];
      // A prompt's floats are read again from the L2 cache for each few inputs.
      const int64_t fit = p.count > kManyRows ? (160 << 10) / (task_rows[i] * p.weight->row_bytes) : kTasksAtOnce;
      const int64_t some = std::min({last - task, ends[i] - task, std::max<int64_t>(fit, 1)});
      const int64_t begin = (task - (i ? ends[i - 1] : 0)) * task_rows[i];
      run_part(p, begin, std::min(begin + some * task_rows[i], p.weight->rows));
      task += some;
    }
  });
}

}  // namespace mtp
