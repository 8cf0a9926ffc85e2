// Wrappers that keep Python's arrays alive as layers and caches, and check their shapes.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "../experts.h"
#include "../kernels.h"

namespace glisk {

namespace nb = nanobind;

inline void require(bool condition, const char* message) {
  if (!condition) {
    throw std::invalid_argument(message);
  }
}

inline void require_shape(const Matrix& out, int rows, int columns) {
  require(out.rows == rows && out.columns == columns, "the output has the wrong shape");
}

// An array's memory, kept alive. The buffer protocol costs a fifth of what DLPack does per call.
struct Buffer {
  Py_buffer view;

  Buffer(nb::handle array, char type, int dimensions, bool written = false) {
    if (PyObject_GetBuffer(array.ptr(), &view, written ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0) {
      throw nb::python_error();
    }
    if (!is_array_of(type, dimensions)) {
      PyBuffer_Release(&view);
      throw std::invalid_argument("an array has the wrong type, rank or layout");
    }
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view); }

  template <class T>
  T* data() const {
    return static_cast<T*>(view.buf);
  }
  size_t size() const { return view.shape[0]; }
  Matrix matrix() const {
    return {data<float>(), int(view.shape[0]), int(view.shape[1]), view.strides[0] / kWordBytes};
  }
  bool is_contiguous() const { return PyBuffer_IsContiguous(&view, 'C'); }

 private:
  // Its rows may be spaced out, but not the values within a row.
  bool is_array_of(char type, int dimensions) const {
    if (view.format[0] != type || view.format[1] || view.ndim != dimensions) {
      return false;
    }
    const int last = dimensions - 1;
    return view.len == 0 || view.shape[last] == 1 || view.strides[last] == view.itemsize;
  }
};

// Returns whether every index is in [0, limit). Read as unsigned, a negative one is too large.
inline bool all_below(const Buffer& indices, int64_t limit) {
  uint32_t largest = 0;
  for (size_t i = 0; i < indices.size(); i++) {
    largest = std::max(largest, indices.data<uint32_t>()[i]);
  }
  return largest < limit;
}

struct PyNorm {
  Buffer weight;
  std::unique_ptr<Buffer> bias;
  Norm norm;

  PyNorm(nb::handle w, nb::handle b, float eps, bool layer_norm) : weight(w, 'f', 1) {
    if (!b.is_none()) {
      bias = std::make_unique<Buffer>(b, 'f', 1);
    }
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

struct PyLoraFactors {
  Buffer down, up, first_pairs;
  LoraFactors factors;

  PyLoraFactors(nb::handle d, nb::handle u, nb::handle firsts, int rank, int pairs, bool exact)
      : down(d, 'B', 1),
        up(u, 'B', 1),
        first_pairs(firsts, 'i', 1),
        factors{
            down.data<char>(), up.data<char>(), first_pairs.data<int32_t>(), rank, pairs, exact} {
    require(rank % kRankGroup == 0 && pairs > 0 && all_below(first_pairs, rank / 2 - pairs + 1),
            "an adapter's panels use ranks that it lacks");
  }

  bool fits(const Weights& layer) const {
    const size_t step_bytes = (factors.exact ? 2 : 1) * kStepBytes;
    const size_t panels = ceil_div(layer.outputs, kPanel) * (layer.gated ? 2 : 1);
    return down.size() == step_bytes * (factors.rank / 2) * ceil_div(layer.inputs, kPanel) &&
           up.size() == step_bytes * factors.pairs * panels && first_pairs.size() == panels;
  }
};

struct PyExperts {
  nb::tuple layers;  // Each expert's gate and up, and then its down.
  MoeLayer moe;
  mutable const KernelSet* checked_for = nullptr;  // The set whose packed sizes were checked.

  PyExperts(nb::tuple pairs, nb::handle b, nb::handle g, int top_k, Routing routing,
            Activation activation)
      : layers(pairs), moe{{}, top_k, routing, activation} {
    const Buffer biases(b, 'f', 1), gains(g, 'f', 1);
    const size_t count = biases.size();
    require(layers.size() == 2 * count && gains.size() == count, "each expert needs all its parts");
    require(top_k > 0 && size_t(top_k) <= count, "there are too few experts to choose from");
    require(0 < routing.top_groups && routing.top_groups <= routing.groups &&
                count % routing.groups == 0,
            "the experts do not come in whole groups");
    for (size_t i = 0; i < count; i++) {
      const Weights up = nb::cast<const PyWeights&>(layers[2 * i]).weights;
      const Weights down = nb::cast<const PyWeights&>(layers[2 * i + 1]).weights;
      moe.experts.push_back({up, down, biases.data<float>()[i], gains.data<float>()[i]});
      const Weights& first = moe.experts[0].gate_up;
      require(up.inputs == first.inputs && down.outputs == first.inputs &&
                  up.outputs == first.outputs && down.inputs == first.outputs,
              "the experts differ in shape");
    }
  }
};

struct PyKvCache {
  Buffer memory;
  KvCache cache;

  PyKvCache(nb::handle bytes, int heads, int head_size, int pages, bool exact)
      : memory(bytes, 'B', 1, true), cache{memory.data<char>(), heads, head_size, pages, exact} {
    require(heads > 0 && pages > 0 && head_size > 0 && head_size <= kMaxHead,
            "heads hold 1 to 576 values");
    require(memory.size() == size_t(heads) * pages * cache.page_bytes(),
            "the cache's memory has the wrong size");
  }
};

struct PyInt8KvCache {
  Buffer memory;
  Int8KvCache cache;

  PyInt8KvCache(nb::handle bytes, int heads, int head_size, int tokens)
      : memory(bytes, 'B', 1, true), cache{memory.data<char>(), heads, head_size, tokens} {
    require(heads > 0 && tokens > 0 && head_size > 0 && head_size <= kMaxInt8Head,
            "heads hold 1 to 256 values");
    require(memory.size() == heads * cache.head_bytes(), "the cache's memory has the wrong size");
  }
};

struct PyDelta {
  Buffer convolution, rates, biases;
  nb::object norm;
  DeltaLayer layer;

  PyDelta(int key_heads, int key_size, nb::handle c, nb::handle r, nb::handle b, nb::object n)
      : convolution(c, 'f', 2), rates(r, 'f', 1), biases(b, 'f', 1), norm(n) {
    const auto& py_norm = nb::cast<const PyNorm&>(n);
    layer = {key_heads,
             int(rates.size()),
             key_size,
             int(py_norm.weight.size()),
             int(convolution.size()),
             convolution.data<float>(),
             rates.data<float>(),
             biases.data<float>(),
             py_norm.norm};
    require(key_heads > 0 && key_size > 0 && layer.value_heads % key_heads == 0 &&
                key_size % kPanel == 0 && layer.value_size % kPanel == 0,
            "DeltaNet heads must come in whole groups, and in multiples of 16 values");
    require(layer.kernel_size > 0 && biases.size() == rates.size() &&
                convolution.matrix().columns == layer.channels() && convolution.is_contiguous(),
            "a DeltaNet layer's weights have the wrong shape");
  }
};

}  // namespace glisk
