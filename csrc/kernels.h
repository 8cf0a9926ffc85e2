// The kernels' interface: their arguments as plain structs, and one KernelSet per instruction set.
//
// A row's result never depends on the other rows in the call, nor on the number of threads:
// every sum has one order, fixed by column and by absolute key position.
#pragma once

#include <cstddef>
#include <cstdint>

// Files compiled for AVX-512 and the like include this header too, so its functions are always
// inlined: the linker could pick such a file's out-of-line copy for every caller.
#define GLISK_INLINE inline __attribute__((always_inline))

namespace glisk {

struct Pool;

constexpr int kPanel = 16;         // Output columns in a weight panel, and tokens in a KV page.
constexpr int kMaxHead = 576;      // Largest attention head (latent attention's).
constexpr int kMaxInt8Head = 256;  // Largest head in int8 attention.
constexpr int kKeyTile = 256;      // Keys that attention takes at a time.
constexpr int kBlock = 32;         // Four-bit weights that share a scale.
constexpr int kRankGroup = 8;      // An adapter's ranks that are projected together.

constexpr int kWordBytes = 4;                    // A word is one float, two int16 or four int8.
constexpr int kStepBytes = kWordBytes * kPanel;  // A step is one word for each column of a panel.
constexpr int kCacheLine = 64;

GLISK_INLINE constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
GLISK_INLINE constexpr int round_up(int n, int d) { return ceil_div(n, d) * d; }

struct Matrix {
  float* data;
  int rows, columns;
  ptrdiff_t stride;  // In floats.
  GLISK_INLINE float* row(int r) const { return data + r * stride; }
  GLISK_INLINE Matrix rows_from(int first, int count) const {
    return {row(first), count, columns, stride};
  }
};

// How a linear layer is quantised. WnAm means n-bit weights and m-bit activations.
enum class Recipe {
  Float,
  W8A14,
  W8A8,  // Twice as fast as W8A14.
  W6A8,  // These two are widened to W8A8's bytes as they are read.
  W5A8,
  // W4A8 from a checkpoint's own 4-bit codes, like GGUF's Q4_0 and Q4_1. A row to be packed is its
  // codes, its scales, and in the second case its minimums.
  Codes,
  CodesWithMinimums,
};

enum class Activation { Identity, Silu, Gelu, GeluTanh, QuickGelu, Tanh };
constexpr int kActivations = 6;

// Packed weights. A gated layer has 2 * outputs rows, gate then up, and gives act(gate) * up.
struct Weights {
  char* data;
  int inputs, outputs;
  bool gated;
  Recipe recipe;
  GLISK_INLINE int rows() const { return gated ? 2 * outputs : outputs; }
  // How many scales and minimums follow the codes of a row to be packed, for each block.
  GLISK_INLINE int code_factors() const {
    if (recipe == Recipe::CodesWithMinimums) {
      return 2;
    }
    return recipe == Recipe::Codes ? 1 : 0;
  }
};

// Packs rows [first, first + rows.rows) into zeroed weights.
struct PackCall {
  Weights weights;
  int first;
  Matrix rows;
  const float* bias;  // Of these rows, or null.
  // A positive factor for each input, the same in every call, or null. As in SmoothQuant, it
  // divides the weights and multiplies the activations before rounding. Floats and codes ignore it.
  const float* balance = nullptr;
};

// LayerNorm if `layer_norm`, RMSNorm otherwise. No `weight` means no norm; `bias` may be null.
struct Norm {
  const float* weight;
  const float* bias;
  float eps;
  bool layer_norm;
};

// A LoRA adapter's addition to a layer's weights: up * down. Each step holds two ranks for kPanel
// inputs or columns: the floats of one rank and then of the other if `exact`, or else words whose
// halves are the two ranks in bfloat16.
struct LoraFactors {
  const char* down;            // [pair of ranks][step along the inputs]
  const char* up;              // [panel][pair], for `pairs` of ranks from the panel's first on.
  const int32_t* first_pairs;  // A fused layer's parts each use only some of the ranks.
  int rank, pairs;             // The rank is a multiple of kRankGroup.
  bool exact;
};

struct LoraRow {
  const LoraFactors* factors = nullptr;  // Null if the row has no adapter.
  float* projected = nullptr;            // Room for a value for each rank.
};

struct LinearCall {
  Matrix x, out;
  Weights weights;
  Norm norm;  // Applied to x.
  Activation activation;
  bool add;                       // Add to `out` instead of overwriting it.
  Weights next{};                 // The following layer's, if known. They are only prefetched.
  const LoraRow* lora = nullptr;  // One for each row, if any has an adapter.
  bool long_sums = false;         // Whether a set with short sums may trade a bit for speed.
};

// One layer's keys and values, as [head][page]. A page holds kPanel tokens in 32-bit words,
// each one float (`exact`) or two int16 that are neighbours along the summed axis:
//   keys [key_steps][token], values [value_panels][value_steps][channel],
//   then a scale for each token's key and one for its value. A value's scale is not finite if the
//   value was not. In an exact cache such a value is stored as zeros, and other scales are 0.
struct KvCache {
  char* data;
  int heads, head_size, pages;
  bool exact;
  GLISK_INLINE int key_steps() const { return exact ? head_size : ceil_div(head_size, 2); }
  GLISK_INLINE int value_steps() const { return exact ? kPanel : kPanel / 2; }
  GLISK_INLINE int value_panels() const { return ceil_div(head_size, kPanel); }
  GLISK_INLINE int values_offset() const { return kStepBytes * key_steps(); }
  GLISK_INLINE int scales_offset() const {
    return values_offset() + kStepBytes * value_panels() * value_steps();
  }
  GLISK_INLINE int page_bytes() const { return scales_offset() + 2 * kStepBytes; }
  GLISK_INLINE char* page(int head, int index) const {
    return data + (size_t(head) * pages + index) * page_bytes();
  }
};

// Norms and rotates queries (in place) and keys, then writes keys and values to their slots.
struct StoreCall {
  Matrix qkv;       // Query heads, key heads, value heads.
  Matrix rotation;  // A cosine for each band, then a sine. No columns: no rotation.
  bool adjacent;    // Band i turns channels (2i, 2i + 1), and otherwise (i, i + bands).
  Norm query_norm, key_norm;
  const int32_t* slots;  // page * kPanel + the offset in the page, for each row.
  int query_heads;
  KvCache cache;
  bool norm_last = false;  // Rotate first.
};

// Norms and rotates every head of x in place, as StoreCall does its queries.
struct HeadsCall {
  Matrix x, rotation;
  bool adjacent;
  Norm norm;
  int head_size;
  bool norm_last = false;
};

// A query sees keys [begin, end) of the sequence whose pages start at table[table_offset].
struct KeyRange {
  int32_t table_offset, begin, end;
};

struct AttendCall {
  Matrix queries, out;
  const KeyRange* key_ranges;
  const int32_t* table;
  int query_heads;
  float scale;
  KvCache cache;
  const float* sinks = nullptr;   // For each query head: an extra softmax logit.
  const float* slopes = nullptr;  // For each query head: ALiBi's slope.
};

// All the keys and values of one sequence in 8 bits, as [head][tile of kKeyTile tokens]. Words hold
// four neighbours along the summed axis. A tile is:
//   keys [page][key_steps][token], then a compensation, a scale and a bias for each token,
//   values [value_panels][kKeyTile / 4][channel], then a compensation and a scale for each channel.
// A head's tiles are followed by its mean query, key and value. As in oneDNN, a compensation (comp)
// is the first value of an integer sum, and cancels an operand's zero point.
struct Int8KvCache {
  char* data;
  int heads, head_size, tokens;
  GLISK_INLINE int tiles() const { return ceil_div(tokens, kKeyTile); }
  GLISK_INLINE int key_steps() const { return ceil_div(head_size, kWordBytes); }
  GLISK_INLINE int width() const { return round_up(head_size, kPanel); }
  GLISK_INLINE int key_comp_offset() const { return kWordBytes * key_steps() * kKeyTile; }
  GLISK_INLINE int key_scales_offset() const { return key_comp_offset() + kWordBytes * kKeyTile; }
  GLISK_INLINE int key_biases_offset() const { return key_scales_offset() + kWordBytes * kKeyTile; }
  GLISK_INLINE int values_offset() const { return key_biases_offset() + kWordBytes * kKeyTile; }
  GLISK_INLINE int value_comp_offset() const { return values_offset() + width() * kKeyTile; }
  GLISK_INLINE int value_scales_offset() const {
    return value_comp_offset() + kWordBytes * width();
  }
  GLISK_INLINE size_t tile_bytes() const { return value_scales_offset() + kWordBytes * width(); }
  GLISK_INLINE size_t head_bytes() const {
    return tiles() * tile_bytes() + 3 * kWordBytes * width();
  }
  GLISK_INLINE char* tile(int head, int index) const {
    return data + head * head_bytes() + index * tile_bytes();
  }
  GLISK_INLINE float* mean_query(int head) const {
    return reinterpret_cast<float*>(tile(head, tiles()));
  }
  GLISK_INLINE float* mean_key(int head) const { return mean_query(head) + width(); }
  GLISK_INLINE float* mean_value(int head) const { return mean_key(head) + width(); }
};

struct QuantiseKvCall {
  const float* const* rows;  // Each token's query heads, key heads and value heads.
  Int8KvCache cache;
};

// Every query sees every key, and has a KV head of its own.
struct Int8AttendCall {
  Matrix queries, out;
  float scale;
  Int8KvCache cache;
};

// Every query sees all the keys of its own sequence, and how far away each is.
struct RelativeAttendCall {
  Matrix qkv, out;
  // A row for each distance from a key to its query, from n - 1 down to 1 - n. No sequence is
  // longer than n.
  Matrix positions;
  const float* biases;    // Added to a query before its product with a position.
  const int32_t* starts;  // Each sequence's first row, and then the number of rows.
  int sequences, heads;
};

// out[row] = activation(bias + the sum of weights[tap] * x[sources[row][tap]]), channel by channel.
struct DepthwiseCall {
  Matrix x, out;
  Matrix weights;          // A row for each tap, and then the bias.
  const int32_t* sources;  // A negative one stands for zeros.
  Activation activation;
};

// A gated DeltaNet layer, after its input projection and before its output one.
struct DeltaLayer {
  int key_heads, value_heads, key_size, value_size;  // Both sizes are multiples of kPanel.
  int kernel_size;
  const float* convolution;     // [kernel_size][channels]
  const float *rates, *biases;  // Of each value head's decay.
  Norm norm;
  GLISK_INLINE int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  GLISK_INLINE int state_values() const {
    return (kernel_size - 1) * channels() + value_heads * key_size * value_size;
  }
};

// Consecutive rows of one sequence. Its state is read from one slot (-1: all zeros) and written to
// another.
struct StateRun {
  int32_t first, tokens, source, target;
};

struct DeltaCall {
  // Queries, keys, values and output gates, then each head's beta, then its time step.
  Matrix x;
  Matrix out;
  Matrix states;  // A row per slot: the convolution's last inputs, then each head's matrix.
  DeltaLayer layer;
  const StateRun* runs;
  int run_count;
};

enum class Elementwise {
  Gate,      // x * sigmoid(other)
  Multiply,  // x * other
  Scale,     // x * first
  Clamp,     // x, between first and second
  Add,       // x + other
  Copy,      // x
  Fill,      // first
};

// `other` may have a single column, which then serves all of its row. `out` may be x.
struct ElementwiseCall {
  Elementwise kind;
  Matrix x, other, out;
  float first = 0, second = 0;
};

struct KernelSet {
  const char* name;
  bool has_short_sums;  // Its byte products are summed in 16 bits: see ops/short_sums.h.
  size_t (*packed_bytes)(const Weights&);
  void (*pack)(Pool&, const PackCall&);
  void (*linear)(Pool&, const LinearCall&);
  void (*norm)(Pool&, const Matrix& x, const Norm&, const Matrix& out, bool add);
  void (*store)(Pool&, const StoreCall&);
  void (*norm_heads)(Pool&, const HeadsCall&);
  void (*attend)(Pool&, const AttendCall&);
  // These two share `count` calls among the threads. All of the calls have the same heads.
  void (*quantise_kv)(Pool&, const QuantiseKvCall*, int count);
  void (*attend_int8)(Pool&, const Int8AttendCall*, int count);
  void (*attend_relative)(Pool&, const RelativeAttendCall&);
  void (*depthwise)(Pool&, const DepthwiseCall&);
  void (*delta_rule)(Pool&, const DeltaCall&);
  void (*elementwise)(Pool&, const ElementwiseCall&);
  void (*activate)(Pool&, const Matrix& x, Activation, const Matrix& out);
};

// The thread pool as plain functions, for the files under isa/, which cannot include pool.h.
int thread_count(const Pool&);    // Any of them may get a task, so each needs its scratch memory.
int active_threads(const Pool&);  // Those among which a run is shared out.
void run_tasks(Pool&, int tasks, void (*task)(const void* context, int index, int thread),
               const void* context);
// Hints that task i of a later run will read from data + i * task_bytes on. Threads prefetch the
// start of their shares whenever they wait.
void hint_prefetch(Pool&, const char* data, size_t task_bytes, int tasks);
// Returns the thread's first hinted address if `task` is its last of this run, or else null.
const char* prefetch_hint_after(const Pool&, int task, int tasks, int thread);
char* shared_scratch(Pool&, size_t bytes);       // Aligned to 64 bytes; valid until the next call.
char* thread_scratch(Pool&, size_t bytes_each);  // The same, with room for every thread.

}  // namespace glisk
