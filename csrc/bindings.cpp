// The Python module. It checks every shape and index, so no argument can reach outside its array.
//
// Calls are queued, as on a GPU stream, and a flush runs them under one release of the GIL. A
// release per call would cost a thread switch per call whenever another Python thread is busy.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <deque>
#include <functional>
#include <stdexcept>
#include <utility>

#include "dispatch.h"
#include "pool.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace glisk {
namespace {

// Flush once this much output is pending, so that temporaries stay in cache and get reused.
constexpr size_t kPendingBytes = 768 << 10;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// An array's memory, kept alive. The buffer protocol costs a fifth of what DLPack does per call.
struct Buffer {
  Py_buffer view;

  Buffer(nb::handle array, char type, int dimensions, bool written = false) {
    if (PyObject_GetBuffer(array.ptr(), &view, written ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0) throw nb::python_error();
    int last = dimensions - 1;
    if (view.format[0] == type && !view.format[1] && view.ndim == dimensions &&
        (view.len == 0 || view.shape[last] == 1 || view.strides[last] == view.itemsize))
      return;
    PyBuffer_Release(&view);
    throw std::invalid_argument("an array has the wrong type, rank or layout");
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view); }

  template <class T>
  T* data() const {
    return static_cast<T*>(view.buf);
  }
  size_t size() const { return view.shape[0]; }
  Matrix matrix() const { return {data<float>(), int(view.shape[0]), int(view.shape[1]), view.strides[0] / 4}; }
};

bool all_below(const Buffer& indices, int64_t limit) {
  uint32_t largest = 0;
  for (size_t i = 0; i < indices.size(); i++) largest = std::max(largest, indices.data<uint32_t>()[i]);
  return largest < limit;
}

struct PyNorm {
  Buffer weight;
  std::unique_ptr<Buffer> bias;
  Norm norm;

  PyNorm(nb::handle w, nb::handle b, float eps, bool layer_norm) : weight(w, 'f', 1) {
    if (!b.is_none()) bias = std::make_unique<Buffer>(b, 'f', 1);
    require(!bias || bias->size() == weight.size(), "a norm's weight and bias differ in size");
    norm = {weight.data<float>(), bias ? bias->data<float>() : nullptr, eps, layer_norm};
  }
};

struct PyWeights {
  Buffer memory;
  Weights weights;

  PyWeights(nb::handle packed, int inputs, int outputs, bool gated, Recipe recipe)
      : memory(packed, 'B', 1), weights{memory.data<char>(), inputs, outputs, gated, recipe} {
    require(inputs > 0 && outputs > 0, "a linear layer needs inputs and outputs");
    require(recipe < Recipe::Codes || inputs % kBlock == 0, "codes come in whole blocks");
  }
};

struct PyCache {
  Buffer memory;
  KvCache cache;

  PyCache(nb::handle bytes, int heads, int head_size, int pages, bool exact)
      : memory(bytes, 'B', 1, true), cache{memory.data<char>(), heads, head_size, pages, exact} {
    require(heads > 0 && pages > 0 && head_size > 0 && head_size <= kMaxHead, "heads hold 1 to 256 values");
    require(memory.size() == size_t(heads) * pages * cache.page_bytes(), "the cache's memory has the wrong size");
  }
};

struct PyDelta {
  Buffer convolution, rates, biases;
  nb::object norm;
  DeltaLayer layer;

  PyDelta(int key_heads, int key_size, nb::handle taps, nb::handle r, nb::handle b, nb::object n)
      : convolution(taps, 'f', 2), rates(r, 'f', 1), biases(b, 'f', 1), norm(n) {
    const auto& how = nb::cast<const PyNorm&>(n);
    layer = {key_heads, int(rates.size()), key_size, int(how.weight.size()), int(convolution.size()), convolution.data<float>(),
             rates.data<float>(), biases.data<float>(), how.norm};
    require(key_heads > 0 && key_size > 0 && layer.value_heads % key_heads == 0 && key_size % kPanel == 0 &&
                layer.value_size % kPanel == 0, "DeltaNet heads must come in whole groups, and in multiples of 16 values");
    require(layer.taps > 0 && biases.size() == rates.size() && convolution.matrix().columns == layer.channels() &&
                PyBuffer_IsContiguous(&convolution.view, 'C'), "a DeltaNet layer's weights have the wrong shape");
  }
};

const KernelSet& find_set(const std::string& name) {
  for (const KernelSet* set : runnable_sets())
    if (name == set->name) return *set;
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

// Calls, and all that they refer to. It can be run again after its arrays have been refilled, so
// indices are checked when a call runs.
struct Program {
  std::vector<std::function<void(Pool&)>> calls;
  std::deque<LinearCall> linears;  // Each learns later which weights follow it.
  std::deque<Buffer> buffers;
  std::vector<nb::object> objects;

  Program() = default;
  Program(const Program&) = delete;
};

class Stream {
 public:
  Stream(const std::string& name, int threads) : set(find_set(name)), pool_((require(threads > 0, "no threads"), threads)) {}

  const KernelSet& set;

  void flush() { run(*take()); }

  // Hands over the queued calls without running them.
  std::unique_ptr<Program> take() {
    pending_ = 0;
    return std::exchange(queued_, std::make_unique<Program>());
  }

  void run(const Program& program) {
    if (program.calls.empty()) return;
    nb::gil_scoped_release release;
    for (auto& call : program.calls) call(pool_);
  }

  // Flushes, and returns the number of tasks in each parallel loop that ran.
  std::vector<int> trace() {
    std::vector<int> tasks;
    pool_.trace = &tasks;
    std::shared_ptr<void> restore(nullptr, [this](void*) { pool_.trace = nullptr; });
    flush();
    return tasks;
  }

  bool flushes_itself = true;

  void pack(nb::handle weights, int first, nb::handle rows, nb::handle bias) {
    Weights w = weights_of(weights);
    Matrix from = hold(rows, 'f', 2).matrix();
    const Buffer* biases = bias.is_none() ? nullptr : &hold(bias, 'f', 1);
    require(!nb::cast<PyWeights&>(weights).memory.view.readonly, "the packed weights are read-only");
    int factors = w.recipe == Recipe::Codes ? 1 : w.recipe == Recipe::CodesWithMinimums ? 2 : 0;
    require(from.columns == w.inputs + factors * (w.inputs / kBlock) && first >= 0 && first + from.rows <= w.outputs << w.gated, "rows outside the layer");
    require(!biases || int(biases->size()) == from.rows, "each row needs one bias");
    const float* values = biases ? biases->data<float>() : nullptr;
    queued_->calls.push_back([=, pack = set.pack](Pool& pool) { pack(pool, w, first, from, values); });
    flush();
  }

  void linear(nb::handle x, nb::handle weights, nb::handle norm, Activation activation, nb::handle out, bool add) {
    LinearCall call{hold(x, 'f', 2).matrix(), hold(out, 'f', 2, true).matrix(), weights_of(weights), {}, activation, add};
    call.norm = norm_of(norm, call.x.columns);
    require(call.x.columns == call.weights.inputs, "the input has the wrong width");
    require(call.out.columns == call.weights.outputs && call.out.rows == call.x.rows, "the output has the wrong shape");
    auto& linears = queued_->linears;
    if (!linears.empty()) linears.back().next = call.weights;
    push(call.out, [&kept = linears.emplace_back(call), linear = set.linear](Pool& pool) { linear(pool, kept); });
  }

  void norm(nb::handle x, nb::handle norm, nb::handle out, bool add) {
    Matrix from = hold(x, 'f', 2).matrix(), to = hold(out, 'f', 2, true).matrix();
    Norm how = norm_of(norm, from.columns);
    require(how.weight && from.rows == to.rows && from.columns == to.columns, "the output has the wrong shape");
    push(to, [=, apply = set.norm](Pool& pool) { apply(pool, from, how, to, add); });
  }

  void store(nb::handle qkv, nb::handle cache, nb::handle slots, nb::handle rotation, bool adjacent, nb::handle query_norm,
             nb::handle key_norm, bool norm_last) {
    StoreCall call{};
    call.qkv = hold(qkv, 'f', 2, true).matrix();
    call.cache = keep<PyCache>(cache).cache;
    call.query_heads = query_heads(call.qkv, call.cache);
    call.query_norm = norm_of(query_norm, call.cache.head_size);
    call.key_norm = norm_of(key_norm, call.cache.head_size);
    call.adjacent = adjacent, call.norm_last = norm_last;
    if (!rotation.is_none()) {
      call.rotation = hold(rotation, 'f', 2).matrix();
      require(call.rotation.rows == call.qkv.rows && call.rotation.columns <= call.cache.head_size, "the rotation does not fit");
    }
    const Buffer& places = hold(slots, 'i', 1);
    require(int(places.size()) == call.qkv.rows, "each row needs one slot");
    call.slots = places.data<int32_t>();
    push({}, [call, &places, store = set.store](Pool& pool) {
      require(all_below(places, int64_t(call.cache.pages) * kPanel), "a slot is outside the cache");
      store(pool, call);
    });
  }

  void attend(nb::handle qkv, nb::handle cache, nb::handle key_ranges, nb::handle table, float scale, nb::handle out) {
    const Buffer &seen = hold(key_ranges, 'i', 2), &pages = hold(table, 'i', 1);
    AttendCall call{hold(qkv, 'f', 2).matrix(), hold(out, 'f', 2, true).matrix(), seen.data<Sight>(), pages.data<int32_t>(),
                    0, scale, keep<PyCache>(cache).cache};
    call.query_heads = query_heads(call.queries, call.cache);
    require(scale > 0, "the scale must be positive");
    require(call.out.rows == call.queries.rows && call.out.columns == call.query_heads * call.cache.head_size,
            "the output has the wrong shape");
    require(int(seen.size()) == call.queries.rows && seen.view.shape[1] == 3 && PyBuffer_IsContiguous(&seen.view, 'C'),
            "each row needs one sight");
    push(call.out, [call, &pages, attend = set.attend](Pool& pool) {
      require(all_below(pages, call.cache.pages), "a page is outside the cache");
      for (const Sight *s = call.key_ranges, *end = s + call.queries.rows; s < end; s++)
        require(s->sequence >= 0 && 0 <= s->begin && s->begin < s->end &&
                    size_t(s->sequence) + (s->end - 1) / kPanel < pages.size(), "a sight is empty or outside the page table");
      attend(pool, call);
    });
  }

  void delta_rule(nb::handle x, nb::handle layer, nb::handle states, nb::handle runs, nb::handle out) {
    const Buffer& listed = hold(runs, 'i', 2);
    DeltaCall call{hold(x, 'f', 2).matrix(), hold(out, 'f', 2, true).matrix(), hold(states, 'f', 2, true).matrix(),
                   keep<PyDelta>(layer).layer, listed.data<Run>(), int(listed.size())};
    int values = call.layer.value_heads * call.layer.value_size;
    require(call.x.columns == call.layer.channels() + values + 2 * call.layer.value_heads, "the input has the wrong width");
    require(call.out.rows == call.x.rows && call.out.columns == values, "the output has the wrong shape");
    require(call.states.columns == call.layer.state_values(), "the states have the wrong size");
    require(listed.view.shape[1] == 4 && PyBuffer_IsContiguous(&listed.view, 'C'), "a run is four numbers");
    push(call.out, [call, apply = set.delta_rule](Pool& pool) {
      int64_t rows = 0;
      for (const Run *r = call.runs, *end = r + call.run_count; r < end; rows += r++->tokens)
        require(r->first == rows && r->tokens > 0 && r->source < call.states.rows && r->target >= 0 &&
                    r->target < call.states.rows && r->source != r->target, "a run is out of order or outside the states");
      require(rows == call.x.rows, "the runs do not cover the rows");
      apply(pool, call);
    });
  }

  void gate(nb::handle x, nb::handle gates) {
    Matrix to = hold(x, 'f', 2, true).matrix(), by = hold(gates, 'f', 2).matrix();
    require(to.rows == by.rows && to.columns == by.columns, "the gates have the wrong shape");
    push({}, [=, apply = set.gate](Pool& pool) { apply(pool, to, by); });
  }

  void activate(nb::handle x, Activation kind, nb::handle out) {
    Matrix from = hold(x, 'f', 2).matrix(), to = hold(out, 'f', 2, true).matrix();
    require(from.rows == to.rows && from.columns == to.columns, "the output has the wrong shape");
    push(to, [=, apply = set.activate](Pool& pool) { apply(pool, from, kind, to); });
  }

 private:
  const Buffer& hold(nb::handle array, char type, int dimensions, bool written = false) {
    return queued_->buffers.emplace_back(array, type, dimensions, written);
  }

  template <class T>
  const T& keep(nb::handle object) {
    queued_->objects.push_back(nb::borrow(object));
    return nb::cast<const T&>(object);
  }

  Weights weights_of(nb::handle object) {
    const auto& packed = keep<PyWeights>(object);
    require(packed.memory.size() == set.packed_bytes(packed.weights), "the packed weights have the wrong size");
    return packed.weights;
  }

  Norm norm_of(nb::handle object, int width) {
    if (object.is_none()) return {};
    const auto& norm = keep<PyNorm>(object);
    require(int(norm.weight.size()) == width, "the norm has the wrong width");
    return norm.norm;
  }

  static int query_heads(const Matrix& qkv, const KvCache& cache) {
    int heads = qkv.columns / cache.head_size - 2 * cache.heads;
    require(qkv.columns % cache.head_size == 0 && heads > 0 && heads % cache.heads == 0, "qkv has the wrong width");
    return heads;
  }

  void push(const Matrix& out, std::function<void(Pool&)> call) {
    queued_->calls.push_back(std::move(call));
    pending_ += size_t(4) * out.rows * out.columns;
    if (flushes_itself && pending_ > kPendingBytes) flush();
  }

  Pool pool_;
  std::unique_ptr<Program> queued_ = std::make_unique<Program>();
  size_t pending_ = 0;
};

// One libm call per value: a vectorised cosine may round the end of an array differently.
void rotation(nb::handle positions, nb::handle axes, nb::handle frequencies, float gain, nb::handle out) {
  Buffer places(positions, 'i', 2), axis_of(axes, 'i', 1), rates(frequencies, 'f', 1), target(out, 'f', 2, true);
  const Matrix to = target.matrix();
  const int bands = int(rates.size());
  require(int(axis_of.size()) == bands && all_below(axis_of, places.size()), "each band needs one of the axes");
  require(to.rows == places.view.shape[1] && to.columns == 2 * bands, "the output has the wrong shape");
  for (int row = 0; row < to.rows; row++)
    for (int band = 0; band < bands; band++) {
      int32_t position = places.data<int32_t>()[axis_of.data<int32_t>()[band] * (places.view.strides[0] / 4) + row];
      float angle = float(position) * rates.data<float>()[band];
      to.row(row)[band] = gain * std::cos(angle);
      to.row(row)[bands + band] = gain * std::sin(angle);
    }
}

}  // namespace
}  // namespace glisk

NB_MODULE(_kernels, m) {
  using namespace glisk;
  nb::set_leak_warnings(false);  // An engine that is still running at exit is no fault.
  m.attr("PAGE_TOKENS") = kPanel;
  nb::enum_<Recipe>(m, "Recipe")
      .value("FLOAT", Recipe::Float)
      .value("WIDE", Recipe::Wide)
      .value("NARROW", Recipe::Narrow)
      .value("NIBBLES", Recipe::Nibbles)
      .value("CODES", Recipe::Codes)
      .value("CODES_WITH_MINIMUMS", Recipe::CodesWithMinimums);
  nb::enum_<Activation>(m, "Activation")
      .value("IDENTITY", Activation::Identity)
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("QUICK_GELU", Activation::QuickGelu);
  nb::class_<PyNorm>(m, "Norm").def(nb::init<nb::handle, nb::handle, float, bool>(), "weight"_a, "bias"_a.none(), "eps"_a, "layer_norm"_a);
  nb::class_<PyWeights>(m, "Weights").def(nb::init<nb::handle, int, int, bool, Recipe>());
  nb::class_<PyCache>(m, "Cache").def(nb::init<nb::handle, int, int, int, bool>());
  nb::class_<PyDelta>(m, "Delta")
      .def(nb::init<int, int, nb::handle, nb::handle, nb::handle, nb::object>())
      .def_prop_ro("outputs", [](const PyDelta& d) { return d.layer.value_heads * d.layer.value_size; });
  nb::class_<Program>(m, "Program");
  nb::class_<Stream>(m, "Stream")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("narrow_bits", [](const Stream& s) { return s.set.narrow_bits; })
      .def_rw("flushes_itself", &Stream::flushes_itself)
      .def("packed_bytes", [](const Stream& s, int inputs, int outputs, bool gated, Recipe recipe) {
        return s.set.packed_bytes({nullptr, inputs, outputs, gated, recipe});
      })
      .def("pack", &Stream::pack, "weights"_a, "first"_a, "rows"_a, "bias"_a.none())
      .def("linear", &Stream::linear, "x"_a, "weights"_a, "norm"_a.none(), "activation"_a, "out"_a, "add"_a)
      .def("norm", &Stream::norm)
      .def("store", &Stream::store, "qkv"_a, "cache"_a, "slots"_a, "rotation"_a.none(), "adjacent"_a, "query_norm"_a.none(),
           "key_norm"_a.none(), "norm_last"_a)
      .def("attend", &Stream::attend)
      .def("delta_rule", &Stream::delta_rule)
      .def("gate", &Stream::gate)
      .def("activate", &Stream::activate)
      .def("flush", &Stream::flush)
      .def("take", &Stream::take)
      .def("run", &Stream::run)
      .def("trace", &Stream::trace);
  m.def("rotation", &rotation);
  m.def("page_bytes", [](int head_size, bool exact) { return KvCache{nullptr, 1, head_size, 1, exact}.page_bytes(); });
  m.def("self_check", [](const std::string& name, int rounds) { return check_against_portable(find_set(name), rounds); });
  m.def("runnable_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : runnable_sets()) names.push_back(set->name);
    return names;
  });
}
