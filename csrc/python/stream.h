// Queues calls of the kernels, as a GPU stream does. It checks every shape and index, so no
// argument can reach outside its array.
//
// A flush runs the calls under one release of the GIL. A release per call would cost a thread
// switch per call whenever another Python thread is busy.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "../pool.h"
#include "handles.h"

namespace glisk {

// Flush once this much output is pending, so that temporaries stay in cache and get reused.
constexpr size_t kPendingBytes = 768 << 10;

// Recorded calls and all that they refer to, like a CUDA graph. It can be run again after its
// arrays have been refilled, so indices are checked when a call runs.
struct Program {
  std::vector<std::function<void(Pool&)>> calls;
  std::deque<LinearCall> linears;  // Each gets its `next` when the following one is queued.
  std::deque<std::vector<LoraRow>> lora_rows;
  std::deque<std::vector<float>> projections;
  std::deque<std::vector<const float*>> row_tables;
  std::deque<Buffer> buffers;
  std::vector<nb::object> objects;

  Program() = default;
  Program(const Program&) = delete;
};

class Stream {
 public:
  Stream(const KernelSet& kernels, int threads, Pool::Decoders decoders)
      : set(kernels), pool_(threads, std::move(decoders)) {}

  const KernelSet& set;
  bool auto_flush = true;  // Whether to flush once kPendingBytes are pending.
  bool long_sums = false;  // For the linear layers that are queued from now on.

  void flush() { run(*take()); }

  // Hands over the queued calls without running them.
  std::unique_ptr<Program> take() {
    pending_ = 0;
    return std::exchange(queued_, std::make_unique<Program>());
  }

  void run(const Program& program) {
    if (program.calls.empty()) {
      return;
    }
    nb::gil_scoped_release release;
    for (auto& call : program.calls) {
      call(pool_);
    }
  }

  // Runs a program on the pool's decoders alone.
  void run_decoding(const Program& program) {
    const Pool::Decoding decoding(pool_);
    run(program);
  }

  // Returns the tasks and seconds of each parallel loop since the last call. The first call starts
  // the record, for benchmarks.
  std::vector<std::pair<int, double>> trace() {
    std::vector<std::pair<int, double>> runs;
    for (const Pool::Run& run : std::exchange(trace_, {})) {
      runs.emplace_back(run.tasks, run.seconds);
    }
    pool_.trace = &trace_;
    return runs;
  }

  void pack(nb::handle weights, int first, nb::handle rows, nb::handle bias, nb::handle balance) {
    Weights w = weights_of(weights);
    Matrix from = hold(rows, 'f', 2).matrix();
    const Buffer* biases = bias.is_none() ? nullptr : &hold(bias, 'f', 1);
    require(!nb::cast<PyWeights&>(weights).memory.view.readonly,
            "the packed weights are read-only");
    const int columns = w.inputs + w.code_factors() * (w.inputs / kBlock);
    require(from.columns == columns && first >= 0 && first + from.rows <= w.rows(),
            "rows outside the layer");
    require(!biases || int(biases->size()) == from.rows, "each row needs one bias");
    PackCall call{w, first, from, biases ? biases->data<float>() : nullptr};
    if (!balance.is_none()) {
      const Buffer& factors = hold(balance, 'f', 1);
      require(int(factors.size()) == w.inputs, "each input needs one factor");
      call.balance = factors.data<float>();
    }
    queued_->calls.push_back([call, pack = set.pack](Pool& pool) { pack(pool, call); });
    flush();
  }

  void linear(nb::handle x, nb::handle weights, nb::handle norm, Activation activation,
              nb::handle out, bool add, nb::handle lora) {
    LinearCall call{hold(x, 'f', 2).matrix(),
                    hold(out, 'f', 2, true).matrix(),
                    weights_of(weights),
                    {},
                    activation,
                    add};
    call.norm = norm_of(norm, call.x.columns);
    call.long_sums = long_sums;
    require(call.x.columns == call.weights.inputs, "the input has the wrong width");
    require_shape(call.out, call.x.rows, call.weights.outputs);
    if (!lora.is_none() && nb::len(lora) > 0) {
      call.lora = lora_rows_of(lora, call);
    }
    auto& linears = queued_->linears;
    if (!linears.empty()) {
      linears.back().next = call.weights;
    }
    const LinearCall& kept = linears.emplace_back(call);
    push(call.out, [&kept, linear = set.linear](Pool& pool) { linear(pool, kept); });
  }

  void norm(nb::handle x, nb::handle norm, nb::handle out, bool add) {
    Matrix from = hold(x, 'f', 2).matrix();
    Matrix to = hold(out, 'f', 2, true).matrix();
    Norm settings = norm_of(norm, from.columns);
    require(settings.weight, "a norm is needed");
    require_shape(to, from.rows, from.columns);
    push(to, [=, apply = set.norm](Pool& pool) { apply(pool, from, settings, to, add); });
  }

  void store(nb::handle qkv, nb::handle cache, nb::handle slots, nb::handle rotation, bool adjacent,
             nb::handle query_norm, nb::handle key_norm, bool norm_last) {
    StoreCall call{};
    call.qkv = hold(qkv, 'f', 2, true).matrix();
    call.cache = keep<PyKvCache>(cache).cache;
    call.query_heads = query_heads(call.qkv, call.cache, 2 * call.cache.heads);
    call.query_norm = norm_of(query_norm, call.cache.head_size);
    call.key_norm = norm_of(key_norm, call.cache.head_size);
    call.adjacent = adjacent;
    call.norm_last = norm_last;
    call.rotation = rotation_of(rotation, call.qkv.rows, call.cache.head_size);
    const Buffer& slot_buffer = hold(slots, 'i', 1);
    require(int(slot_buffer.size()) == call.qkv.rows, "each row needs one slot");
    call.slots = slot_buffer.data<int32_t>();
    push({}, [call, &slot_buffer, store = set.store](Pool& pool) {
      require(all_below(slot_buffer, int64_t(call.cache.pages) * kPanel),
              "a slot is outside the cache");
      store(pool, call);
    });
  }

  void norm_heads(nb::handle x, int size, nb::handle norm, nb::handle rotation, bool adjacent,
                  bool norm_last) {
    HeadsCall call{
        hold(x, 'f', 2, true).matrix(), {}, adjacent, norm_of(norm, size), size, norm_last};
    require(size > 0 && call.x.columns % size == 0, "the heads have the wrong width");
    call.rotation = rotation_of(rotation, call.x.rows, size);
    push({}, [call, apply = set.norm_heads](Pool& pool) { apply(pool, call); });
  }

  void attend(nb::handle queries, nb::handle cache, nb::handle key_ranges, nb::handle table,
              float scale, nb::handle out, nb::handle sinks, nb::handle slopes) {
    const Buffer& ranges = hold(key_ranges, 'i', 2);
    const Buffer& pages = hold(table, 'i', 1);
    AttendCall call{hold(queries, 'f', 2).matrix(),
                    hold(out, 'f', 2, true).matrix(),
                    ranges.data<KeyRange>(),
                    pages.data<int32_t>(),
                    0,
                    scale,
                    keep<PyKvCache>(cache).cache};
    call.query_heads = query_heads(call.queries, call.cache, 0);
    call.sinks = per_head(sinks, call.query_heads);
    call.slopes = per_head(slopes, call.query_heads);
    require(scale > 0, "the scale must be positive");
    require_shape(call.out, call.queries.rows, call.query_heads * call.cache.head_size);
    require(int(ranges.size()) == call.queries.rows && ranges.view.shape[1] == 3 &&
                ranges.is_contiguous(),
            "each row needs one range of keys");
    push(call.out, [call, &pages, attend = set.attend](Pool& pool) {
      require(all_below(pages, call.cache.pages), "a page is outside the cache");
      for (int row = 0; row < call.queries.rows; row++) {
        const KeyRange& range = call.key_ranges[row];
        require(0 <= range.begin && range.begin < range.end, "a range of keys is empty");
        const size_t last_page = size_t(range.table_offset) + (range.end - 1) / kPanel;
        require(range.table_offset >= 0 && last_page < pages.size(),
                "a range of keys is outside the page table");
      }
      attend(pool, call);
    });
  }

  // Takes a list of (Int8KvCache, the runs of its tokens' queries, keys and values).
  void quantise_kv(nb::handle sequences) {
    std::vector<QuantiseKvCall> calls;
    for (nb::handle sequence : sequences) {
      const Int8KvCache cache = int8_cache_of(sequence[0], calls);
      auto& rows = queued_->row_tables.emplace_back();
      for (nb::handle run : nb::object(sequence[1])) {
        const Matrix qkv = hold(run, 'f', 2).matrix();
        require(qkv.columns == 3 * cache.heads * cache.head_size, "the keys have the wrong width");
        for (int row = 0; row < qkv.rows; row++) {
          rows.push_back(qkv.row(row));
        }
      }
      require(int(rows.size()) == cache.tokens, "the keys do not fill the cache");
      calls.push_back({rows.data(), cache});
    }
    require(!calls.empty(), "there are no keys");
    push({}, [calls, apply = set.quantise_kv](Pool& pool) {
      apply(pool, calls.data(), int(calls.size()));
    });
  }

  // Takes a list of (Int8KvCache, how many of the following queries attend to it).
  void attend_int8(nb::handle queries, nb::handle runs, float scale, nb::handle out) {
    const Matrix from = hold(queries, 'f', 2).matrix();
    const Matrix to = hold(out, 'f', 2, true).matrix();
    require(scale > 0, "the scale must be positive");
    require_shape(to, from.rows, from.columns);
    std::vector<Int8AttendCall> calls;
    int first = 0;
    for (nb::handle run : runs) {
      const Int8KvCache cache = int8_cache_of(run[0], calls);
      const int count = nb::cast<int>(run[1]);
      require(from.columns == cache.heads * cache.head_size, "the queries have the wrong width");
      require(0 < count && count <= from.rows - first, "a run is empty or outside the queries");
      calls.push_back({from.rows_from(first, count), to.rows_from(first, count), scale, cache});
      first += count;
    }
    require(!calls.empty() && first == from.rows, "the runs do not cover the queries");
    push(to, [calls, attend = set.attend_int8](Pool& pool) {
      attend(pool, calls.data(), int(calls.size()));
    });
  }

  void attend_relative(nb::handle qkv, nb::handle positions, nb::handle biases, nb::handle starts,
                       int heads, nb::handle out) {
    const Matrix bias = hold(biases, 'f', 2).matrix();
    const Buffer& listed = hold(starts, 'i', 1);
    const RelativeAttendCall call{hold(qkv, 'f', 2).matrix(),
                                  hold(out, 'f', 2, true).matrix(),
                                  hold(positions, 'f', 2).matrix(),
                                  bias.data,
                                  listed.data<int32_t>(),
                                  int(listed.size()) - 1,
                                  heads};
    const int width = call.out.columns;
    require(heads > 0 && width > 0 && width % heads == 0, "the heads have the wrong width");
    require_shape(call.qkv, call.out.rows, 3 * width);
    require_shape(call.positions, call.positions.rows | 1, width);
    require_shape(bias, 1, width);
    require(call.sequences > 0, "a sequence is needed");
    push(call.out, [call, attend = set.attend_relative](Pool& pool) {
      require(call.starts[0] == 0 && call.starts[call.sequences] == call.out.rows,
              "the sequences do not cover the rows");
      for (int i = 0; i < call.sequences; i++) {
        const int64_t tokens = int64_t(call.starts[i + 1]) - call.starts[i];
        require(0 < tokens && tokens <= call.positions.rows / 2 + 1,
                "a sequence is empty or longer than its positions");
      }
      attend(pool, call);
    });
  }

  void depthwise(nb::handle x, nb::handle weights, nb::handle sources, Activation activation,
                 nb::handle out) {
    const Buffer& listed = hold(sources, 'i', 2);
    const DepthwiseCall call{hold(x, 'f', 2).matrix(), hold(out, 'f', 2, true).matrix(),
                             hold(weights, 'f', 2).matrix(), listed.data<int32_t>(), activation};
    const int taps = listed.view.shape[1];
    require(listed.is_contiguous(), "the sources must be contiguous");
    require_shape(call.weights, taps + 1, call.x.columns);
    require_shape(call.out, listed.size(), call.x.columns);
    push(call.out, [call, taps, apply = set.depthwise](Pool& pool) {
      for (size_t i = 0; i < size_t(call.out.rows) * taps; i++) {
        require(call.sources[i] < call.x.rows, "a source is outside the input");
      }
      apply(pool, call);
    });
  }

  void delta_rule(nb::handle x, nb::handle layer, nb::handle states, nb::handle runs,
                  nb::handle out) {
    const Buffer& listed = hold(runs, 'i', 2);
    DeltaCall call{hold(x, 'f', 2).matrix(),
                   hold(out, 'f', 2, true).matrix(),
                   hold(states, 'f', 2, true).matrix(),
                   keep<PyDelta>(layer).layer,
                   listed.data<StateRun>(),
                   int(listed.size())};
    int values = call.layer.value_heads * call.layer.value_size;
    require(call.x.columns == call.layer.channels() + values + 2 * call.layer.value_heads,
            "the input has the wrong width");
    require_shape(call.out, call.x.rows, values);
    require(call.states.columns == call.layer.state_values(), "the states have the wrong size");
    require(listed.view.shape[1] == 4 && listed.is_contiguous(), "a run is four numbers");
    push(call.out, [call, apply = set.delta_rule](Pool& pool) {
      int64_t rows = 0;
      for (int i = 0; i < call.run_count; i++) {
        const StateRun& run = call.runs[i];
        const int slots = call.states.rows;
        require(run.first == rows && run.tokens > 0, "a run is empty or out of order");
        require(run.source < slots && run.target >= 0 && run.target < slots,
                "a run is outside the states");
        require(run.source != run.target, "a run writes the state that it reads");
        rows += run.tokens;
      }
      require(rows == call.x.rows, "the runs do not cover the rows");
      apply(pool, call);
    });
  }

  void add_experts(nb::handle x, nb::handle logits, nb::handle experts, nb::handle out) {
    const Matrix from = hold(x, 'f', 2).matrix();
    const Matrix scores = hold(logits, 'f', 2).matrix();
    const Matrix to = hold(out, 'f', 2, true).matrix();
    const PyExperts& given = keep<PyExperts>(experts);
    if (given.checked_for != &set) {
      for (nb::handle layer : given.layers) {
        weights_of(layer);
      }
      given.checked_for = &set;
    }
    const MoeLayer& moe = given.moe;
    require(from.columns == moe.experts[0].gate_up.inputs, "the input has the wrong width");
    require(scores.rows == from.rows && size_t(scores.columns) == moe.experts.size(),
            "each row needs a logit for each expert");
    require_shape(to, from.rows, from.columns);
    push(to, [&moe, &kernels = set, from, scores, to](Pool& pool) {
      glisk::add_experts(pool, kernels, moe, from, scores, to);
    });
  }

  void elementwise(Elementwise kind, nb::handle x, nb::handle other, nb::handle out, float first,
                   float second) {
    const ElementwiseCall call{kind,
                               hold(x, 'f', 2).matrix(),
                               hold(other, 'f', 2).matrix(),
                               hold(out, 'f', 2, true).matrix(),
                               first,
                               second};
    const int rows = call.x.rows, columns = call.x.columns;
    require(call.other.rows == rows && (call.other.columns == columns || call.other.columns == 1),
            "the factors have the wrong shape");
    require_shape(call.out, rows, columns);
    push(call.out, [call, apply = set.elementwise](Pool& pool) { apply(pool, call); });
  }

  void activate(nb::handle x, Activation kind, nb::handle out) {
    Matrix from = hold(x, 'f', 2).matrix();
    Matrix to = hold(out, 'f', 2, true).matrix();
    require_shape(to, from.rows, from.columns);
    push(to, [=, apply = set.activate](Pool& pool) { apply(pool, from, kind, to); });
  }

 private:
  // These two keep an argument alive for as long as the queued calls.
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
    require(packed.memory.size() == set.packed_bytes(packed.weights),
            "the packed weights have the wrong size");
    return packed.weights;
  }

  template <class Call>
  Int8KvCache int8_cache_of(const nb::object& object, const std::vector<Call>& others) {
    const Int8KvCache cache = keep<PyInt8KvCache>(object).cache;
    require(others.empty() || others[0].cache.heads == cache.heads, "the caches differ in heads");
    return cache;
  }

  // Converts a list of (LoraFactors, begin, end) to one entry per row.
  const LoraRow* lora_rows_of(nb::handle runs, const LinearCall& call) {
    auto& rows = queued_->lora_rows.emplace_back(call.x.rows);
    for (nb::handle run : runs) {
      const nb::object object = run[0];
      const PyLoraFactors& given = keep<PyLoraFactors>(object);
      const int begin = nb::cast<int>(run[1]), end = nb::cast<int>(run[2]);
      require(given.fits(call.weights), "the adapter has the wrong shape");
      require(0 <= begin && begin <= end && end <= call.x.rows, "the adapter's rows are outside");
      const size_t rank = given.factors.rank;
      float* projected = queued_->projections.emplace_back((end - begin) * rank).data();
      for (int row = begin; row < end; row++) {
        rows[row] = {&given.factors, projected + (row - begin) * rank};
      }
    }
    return rows.data();
  }

  Norm norm_of(nb::handle object, int width) {
    if (object.is_none()) {
      return {};
    }
    const auto& norm = keep<PyNorm>(object);
    require(int(norm.weight.size()) == width, "the norm has the wrong width");
    return norm.norm;
  }

  const float* per_head(nb::handle object, int heads) {
    if (object.is_none()) {
      return nullptr;
    }
    const Buffer& values = hold(object, 'f', 1);
    require(int(values.size()) == heads, "each head needs one value");
    return values.data<float>();
  }

  Matrix rotation_of(nb::handle object, int rows, int head_size) {
    if (object.is_none()) {
      return {};
    }
    const Matrix rotation = hold(object, 'f', 2).matrix();
    require(rotation.rows == rows && rotation.columns <= head_size, "the rotation does not fit");
    return rotation;
  }

  static int query_heads(const Matrix& x, const KvCache& cache, int other_heads) {
    int heads = x.columns / cache.head_size - other_heads;
    const bool has_enough = heads >= (other_heads ? 0 : 1);  // Keys may be stored alone.
    require(x.columns % cache.head_size == 0 && has_enough && heads % cache.heads == 0,
            "the queries have the wrong width");
    return heads;
  }

  // Queues a call that will fill `out`.
  void push(const Matrix& out, std::function<void(Pool&)> call) {
    queued_->calls.push_back(std::move(call));
    pending_ += sizeof(float) * out.rows * out.columns;
    if (auto_flush && pending_ > kPendingBytes) {
      flush();
    }
  }

  Pool pool_;
  std::vector<Pool::Run> trace_;
  std::unique_ptr<Program> queued_ = std::make_unique<Program>();
  size_t pending_ = 0;
};

}  // namespace glisk
