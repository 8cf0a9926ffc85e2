// What the kernels compute, as plain data. Each instruction set fills in one KernelSet.
//
// A row's result never depends on the other rows in the call, nor on the number of threads:
// every sum has one order, fixed by column and by absolute key position.
#pragma once

#include <cstddef>
#include <cstdint>

// Wide instruction sets include this header too. An out-of-line copy of one of its functions
// could be the one that the linker keeps for everybody.
#define GLISK_INLINE inline __attribute__((always_inline))

namespace glisk {

struct Pool;

constexpr int kPanel = 16;           // Output columns in a weight panel, and tokens in a KV page.
constexpr int kMaxHead = 576;        // Largest attention head, which is a latent one,
constexpr int kMaxCoarseHead = 256;  // and the largest in 8 bits.
constexpr int kKeyTile = 256;        // Keys that attention takes at a time.
constexpr int kBlock = 32;           // Four-bit weights that share a scale.
constexpr int kRankGroup = 8;        // An adapter's ranks that are projected together.

GLISK_INLINE constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
GLISK_INLINE constexpr int round_up(int n, int d) { return ceil_div(n, d) * d; }

struct Matrix {
  float* data;
  int rows, columns;
  ptrdiff_t stride;  // In floats.
  GLISK_INLINE float* row(int r) const { return data + r * stride; }
};

enum class Recipe {
  Float,    // float32 throughout.
  Wide,     // 8-bit weights, 14-bit activations.
  Narrow,   // Weights of KernelSet::narrow_bits, 8-bit activations: twice the rate of Wide.
  Nibbles,  // 4-bit weights, 8-bit activations.
  // The same from a file's own 4-bit codes. A row to be packed is its codes, its scales, and in the
  // second case its minimums.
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
  // For Wide, Narrow and Nibbles: a positive factor for each input, the same in every call, or
  // null. It moves from the weights to the activations before both are rounded.
  const float* balance = nullptr;
};

// LayerNorm if `layer_norm`, RMSNorm otherwise. No `weight` means no norm; `bias` may be null.
struct Norm {
  const float* weight;
  const float* bias;
  float eps;
  bool layer_norm;
};

// What an adapter adds to a layer's weights: up * down. Both are in steps, each of two ranks for
// kPanel inputs or columns: the floats of one and then the other if `exact`, or else words whose
// halves are the two in bfloat16.
struct LowRank {
  const char* down;            // [pair of ranks][step along the inputs]
  const char* up;              // [panel][pair], for `pairs` of ranks from the panel's first on.
  const int32_t* first_pairs;  // A fused layer's parts each use only some of the ranks.
  int rank, pairs;             // The rank is a multiple of kRankGroup.
  bool exact;
};

struct AdaptedRow {
  const LowRank* factors = nullptr;  // Null if the row has no adapter.
  float* projected = nullptr;        // Room for a value for each rank.
};

struct LinearCall {
  Matrix x, out;
  Weights weights;
  Norm norm;  // Applied to x.
  Activation activation;
  bool add;        // Add to `out` in place of overwriting it.
  Weights next{};  // The following layer's, if known. They are only prefetched.
  const AdaptedRow* adapted = nullptr;  // One for each row, if any has an adapter.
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
  GLISK_INLINE int values_offset() const { return 64 * key_steps(); }
  GLISK_INLINE int scales_offset() const {
    return values_offset() + 64 * value_panels() * value_steps();
  }
  GLISK_INLINE int page_bytes() const { return scales_offset() + 128; }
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
  const int32_t* slots;  // page * kPanel + the place in the page, for each row.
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
  const float* sinks = nullptr;   // For each query head: a score that joins only the denominator.
  const float* slopes = nullptr;  // For each query head: what a score loses for each step back.
};

// All the keys and values of one sequence in 8 bits, as [head][tile of kKeyTile tokens]. Words hold
// four neighbours along the summed axis. A tile is:
//   keys [page][key_steps][token], then a start of the sum and a scale for each token,
//   values [value_panels][kKeyTile / 4][channel], then a start of the sum for each channel.
// A head's tiles are followed by a scale and a centre for each channel of its values.
struct CoarseCache {
  char* data;
  int heads, head_size, tokens;
  GLISK_INLINE int tiles() const { return ceil_div(tokens, kKeyTile); }
  GLISK_INLINE int key_steps() const { return ceil_div(head_size, 4); }
  GLISK_INLINE int width() const { return round_up(head_size, kPanel); }
  GLISK_INLINE int key_starts_offset() const { return 4 * key_steps() * kKeyTile; }
  GLISK_INLINE int key_scales_offset() const { return key_starts_offset() + 4 * kKeyTile; }
  GLISK_INLINE int values_offset() const { return key_scales_offset() + 4 * kKeyTile; }
  GLISK_INLINE int value_starts_offset() const { return values_offset() + width() * kKeyTile; }
  GLISK_INLINE size_t tile_bytes() const { return value_starts_offset() + 4 * width(); }
  GLISK_INLINE size_t head_bytes() const { return tiles() * tile_bytes() + 8 * width(); }
  GLISK_INLINE char* tile(int head, int index) const {
    return data + head * head_bytes() + index * tile_bytes();
  }
  GLISK_INLINE float* value_scales(int head) const {
    return reinterpret_cast<float*>(tile(head, tiles()));
  }
  GLISK_INLINE float* value_centres(int head) const { return value_scales(head) + width(); }
};

// Every query sees every key, and has a KV head of its own.
struct CoarseAttendCall {
  Matrix queries, out;
  float scale;
  CoarseCache cache;
};

// A gated DeltaNet layer, after its input projection and before its output one.
struct DeltaLayer {
  int key_heads, value_heads, key_size, value_size, taps;  // Both sizes are multiples of kPanel.
  const float* convolution;                                // [taps][channels]
  const float *rates, *biases;                             // Of each value head's decay.
  Norm norm;
  GLISK_INLINE int channels() const { return 2 * key_heads * key_size + value_heads * value_size; }
  GLISK_INLINE int state_values() const {
    return (taps - 1) * channels() + value_heads * key_size * value_size;
  }
};

// Consecutive rows of one sequence. Its state is read from one slot (-1: all zeros) and written to
// another.
struct Run {
  int32_t first, tokens, source, target;
};

struct DeltaCall {
  // Queries, keys, values and output gates, then each head's write strength, then its time step.
  Matrix x;
  Matrix out;
  Matrix states;  // A row per slot: the convolution's last inputs, then each head's matrix.
  DeltaLayer layer;
  const Run* runs;
  int run_count;
};

enum class Elementwise {
  Gate,      // x * sigmoid(other)
  Multiply,  // x * other
  Scale,     // x * first
  Clamp,     // x, between first and second
};

// `other` may have a single column, which then serves all of its row. `out` may be x.
struct ElementwiseCall {
  Elementwise kind;
  Matrix x, other, out;
  float first = 0, second = 0;
};

struct KernelSet {
  const char* name;
  int narrow_bits;
  size_t (*packed_bytes)(const Weights&);
  void (*pack)(Pool&, const PackCall&);
  void (*linear)(Pool&, const LinearCall&);
  void (*norm)(Pool&, const Matrix& x, const Norm&, const Matrix& out, bool add);
  void (*store)(Pool&, const StoreCall&);
  void (*norm_heads)(Pool&, const HeadsCall&);
  void (*attend)(Pool&, const AttendCall&);
  // Rounds a 16-bit cache whose pages are in order. Both are null unless `narrow_bits` is 8.
  void (*coarsen)(Pool&, const KvCache& from, const CoarseCache& to);
  void (*attend_coarse)(Pool&, const CoarseAttendCall&);
  void (*delta_rule)(Pool&, const DeltaCall&);
  void (*elementwise)(Pool&, const ElementwiseCall&);
  void (*activate)(Pool&, const Matrix& x, Activation, const Matrix& out);
};

// For each set's file, which sees no standard library: see pool.h.
int thread_count(const Pool&);
void run_tasks(Pool&, int tasks, void (*task)(const void* context, int index, int thread),
               const void* context);
// Says that task i of a later run will read from data + i * task_bytes on. Threads prefetch the
// start of their shares whenever they wait.
void announce(Pool&, const char* data, size_t task_bytes, int tasks);
// Returns where the thread's share of that starts if `task` ends its share of this run, else null.
const char* announced_after(const Pool&, int task, int tasks, int thread);
char* shared_scratch(Pool&, size_t bytes);       // Aligned to 64 bytes; valid until the next call.
char* thread_scratch(Pool&, size_t bytes_each);  // The same, with room for every thread.

}  // namespace glisk
