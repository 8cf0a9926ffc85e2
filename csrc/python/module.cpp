// The Python module, whose types are in _kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "../dispatch.h"
#include "stream.h"

using namespace nanobind::literals;

namespace glisk {
namespace {

const KernelSet& find_set(const std::string& name) {
  for (const KernelSet* set : runnable_sets()) {
    if (name == set->name) {
      return *set;
    }
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

// Writes each token's cosines and sines, with one libm call per value: a vectorised cosine may
// round the end of an array differently.
void rotation(nb::handle positions, nb::handle axes, nb::handle frequencies, float gain,
              nb::handle out) {
  Buffer by_axis(positions, 'i', 2);
  Buffer axis_of(axes, 'i', 1);
  Buffer rates(frequencies, 'f', 1);
  Buffer target(out, 'f', 2, true);
  const Matrix to = target.matrix();
  const int bands = int(rates.size());
  require(int(axis_of.size()) == bands && all_below(axis_of, by_axis.size()),
          "each band needs one of the axes");
  require_shape(to, int(by_axis.view.shape[1]), 2 * bands);
  const ptrdiff_t stride = by_axis.view.strides[0] / kWordBytes;
  for (int row = 0; row < to.rows; row++) {
    for (int band = 0; band < bands; band++) {
      int32_t axis = axis_of.data<int32_t>()[band];
      int32_t position = by_axis.data<int32_t>()[axis * stride + row];
      float angle = float(position) * rates.data<float>()[band];
      to.row(row)[band] = gain * std::cos(angle);
      to.row(row)[bands + band] = gain * std::sin(angle);
    }
  }
}

}  // namespace
}  // namespace glisk

NB_MODULE(_kernels, m) {
  using namespace glisk;
  nb::set_leak_warnings(false);  // An engine that is still running at exit is no fault.
  m.attr("MAX_INT8_HEAD") = kMaxInt8Head;
  m.attr("PAGE_TOKENS") = kPanel;
  m.attr("RANK_GROUP") = kRankGroup;
  nb::enum_<Recipe>(m, "Recipe")
      .value("FLOAT", Recipe::Float)
      .value("W8A14", Recipe::W8A14)
      .value("W8A8", Recipe::W8A8)
      .value("W6A8", Recipe::W6A8)
      .value("W5A8", Recipe::W5A8)
      .value("CODES", Recipe::Codes)
      .value("CODES_WITH_MINIMUMS", Recipe::CodesWithMinimums);
  nb::enum_<Activation>(m, "Activation")
      .value("IDENTITY", Activation::Identity)
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("QUICK_GELU", Activation::QuickGelu)
      .value("TANH", Activation::Tanh);
  nb::enum_<Elementwise>(m, "Elementwise")
      .value("GATE", Elementwise::Gate)
      .value("MULTIPLY", Elementwise::Multiply)
      .value("SCALE", Elementwise::Scale)
      .value("CLAMP", Elementwise::Clamp)
      .value("ADD", Elementwise::Add)
      .value("COPY", Elementwise::Copy)
      .value("FILL", Elementwise::Fill);
  nb::class_<PyNorm>(m, "Norm")
      .def(nb::init<nb::handle, nb::handle, float, bool>(), "weight"_a, "bias"_a.none(), "eps"_a,
           "layer_norm"_a)
      .def_prop_ro("size", [](const PyNorm& n) { return n.weight.size(); });
  nb::class_<PyWeights>(m, "Weights").def(nb::init<nb::handle, int, int, bool, Recipe>());
  nb::class_<PyLoraFactors>(m, "LoraFactors")
      .def(nb::init<nb::handle, nb::handle, nb::handle, int, int, bool>());
  nb::class_<Routing>(m, "Routing").def(nb::init<bool, bool, bool, int, int>());
  nb::class_<PyExperts>(m, "Experts")
      .def(nb::init<nb::tuple, nb::handle, nb::handle, int, Routing, Activation>());
  nb::class_<PyKvCache>(m, "KvCache").def(nb::init<nb::handle, int, int, int, bool>());
  nb::class_<PyInt8KvCache>(m, "Int8KvCache").def(nb::init<nb::handle, int, int, int>());
  nb::class_<PyDelta>(m, "DeltaLayer")
      .def(nb::init<int, int, nb::handle, nb::handle, nb::handle, nb::object>())
      .def_prop_ro("outputs",
                   [](const PyDelta& d) { return d.layer.value_heads * d.layer.value_size; });
  nb::class_<Program>(m, "Program");
  nb::class_<Stream>(m, "Stream")
      .def("__init__",
           [](Stream* self, const std::string& name, int threads, int decode_threads,
              std::vector<int> decode_cpus) {
             require(0 < decode_threads && decode_threads <= threads, "a stream needs a thread");
             new (self) Stream(find_set(name), threads, {decode_threads, std::move(decode_cpus)});
           })
      .def_prop_ro("has_short_sums", [](const Stream& s) { return s.set.has_short_sums; })
      .def_rw("long_sums", &Stream::long_sums)
      .def_rw("auto_flush", &Stream::auto_flush)
      .def("packed_bytes",
           [](const Stream& s, int inputs, int outputs, bool gated, Recipe recipe) {
             return s.set.packed_bytes({nullptr, inputs, outputs, gated, recipe});
           })
      .def("pack", &Stream::pack, "weights"_a, "first"_a, "rows"_a, "bias"_a.none(),
           "balance"_a.none())
      .def("linear", &Stream::linear, "x"_a, "weights"_a, "norm"_a.none(), "activation"_a, "out"_a,
           "add"_a, "lora"_a.none() = nb::none())
      .def("norm", &Stream::norm)
      .def("store", &Stream::store, "qkv"_a, "cache"_a, "slots"_a, "rotation"_a.none(),
           "adjacent"_a, "query_norm"_a.none(), "key_norm"_a.none(), "norm_last"_a)
      .def("norm_heads", &Stream::norm_heads, "x"_a, "size"_a, "norm"_a.none(), "rotation"_a.none(),
           "adjacent"_a, "norm_last"_a)
      .def("attend", &Stream::attend, "queries"_a, "cache"_a, "key_ranges"_a, "table"_a, "scale"_a,
           "out"_a, "sinks"_a.none() = nb::none(), "slopes"_a.none() = nb::none())
      .def("quantise_kv", &Stream::quantise_kv)
      .def("attend_int8", &Stream::attend_int8)
      .def("attend_relative", &Stream::attend_relative)
      .def("depthwise", &Stream::depthwise)
      .def("delta_rule", &Stream::delta_rule)
      .def("add_experts", &Stream::add_experts)
      .def("elementwise", &Stream::elementwise)
      .def("activate", &Stream::activate)
      .def("flush", &Stream::flush)
      .def("take", &Stream::take)
      .def("run", &Stream::run)
      .def("run_decoding", &Stream::run_decoding)
      .def("trace", &Stream::trace);
  m.def("rotation", &rotation);
  m.def("page_bytes", [](int head_size, bool exact) {
    return KvCache{nullptr, 1, head_size, 1, exact}.page_bytes();
  });
  m.def("int8_head_bytes", [](int head_size, int tokens) {
    return Int8KvCache{nullptr, 1, head_size, tokens}.head_bytes();
  });
  m.def("self_check", [](const std::string& name, int rounds) {
    return check_against_portable(find_set(name), rounds);
  });
  m.def("runnable_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : runnable_sets()) {
      names.push_back(set->name);
    }
    return names;
  });
}
