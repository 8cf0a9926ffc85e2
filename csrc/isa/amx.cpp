// x86 with AMX, whose tiles take the 8-bit linear layers and attention: Xeons since Sapphire
// Rapids.
//
// A tile is 16 rows of 64 bytes. Sixteen steps of a panel are one, as they lie in memory. The sums
// are those of AVX-512 VNNI, so calls with few tokens use that instead, with the same result.
#include "x86_512.h"
#include "x86_vnni.h"
// The kernels need the primitives above.
#include "../ops/kernel_set.h"

namespace glisk {
namespace {

constexpr int kAmxRows = 16;
constexpr int kAmxRowBytes = 64;
constexpr int kAmxBytes = kAmxRows * kAmxRowBytes;

// Palette 1, with all eight tiles at full size.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

// GCC's intrinsics do not tell it which memory the tile instructions touch.
GLISK_INLINE void compiler_fence(const void* memory) {
  __asm__ volatile("" : : "r"(memory) : "memory");
}

// Loading a configuration is slow, and another library on this thread may have loaded its own.
GLISK_INLINE void configure_tiles() {
  TileConfig current;
  compiler_fence(&current);
  _tile_storeconfig(&current);
  compiler_fence(&current);
  if (__builtin_memcmp(&current, &kTileConfig, sizeof current) != 0) {
    _tile_loadconfig(&kTileConfig);
  }
}

struct AmxMicrokernel {
  using Operands = A8Operands;
  static constexpr int kTokens = 2 * kAmxRows;

  // Writes the integer sums of one or two tiles of tokens, with two panels from `panel` on. An odd
  // last panel is taken twice. Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
  template <bool TwoTiles>
  static void multiply_pair(const StripArgs& f, int panel, StripRow* out) {
    const int other = min(panel + 1, f.panels - 1);
    const char* left = f.weights + panel * f.panel_bytes;
    const char* right = f.weights + other * f.panel_bytes;
    const char* ahead = f.ahead_of(panel);
    const int ahead_bytes = ceil_div(2 * kAmxBytes, f.passes);
    _tile_loadd(0, f.compensation + kStepBytes * panel, 0);
    _tile_loadd(1, f.compensation + kStepBytes * other, 0);
    if constexpr (TwoTiles) {
      _tile_loadd(2, f.compensation + kStepBytes * panel, 0);
      _tile_loadd(3, f.compensation + kStepBytes * other, 0);
    }
    for (int k = 0; k < f.depth; k += kAmxRowBytes) {
      _tile_loadd(4, f.rows + k, f.row_bytes);
      _tile_loadd(6, left + k * kPanel, kAmxRowBytes);
      _tile_dpbusd(0, 4, 6);
      _tile_loadd(7, right + k * kPanel, kAmxRowBytes);
      _tile_dpbusd(1, 4, 7);
      if constexpr (TwoTiles) {
        _tile_loadd(5, f.rows + kAmxRows * f.row_bytes + k, f.row_bytes);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
      }
      prefetch(ahead, ahead_bytes);
      ahead += ahead_bytes;
    }
    _tile_stored(0, out[0] + kPanel * panel, sizeof(StripRow));
    _tile_stored(1, out[0] + kPanel * other, sizeof(StripRow));
    if constexpr (TwoTiles) {
      _tile_stored(2, out[kAmxRows] + kPanel * panel, sizeof(StripRow));
      _tile_stored(3, out[kAmxRows] + kPanel * other, sizeof(StripRow));
    }
  }

  static void multiply(const StripArgs& f, StripRow* out) {
    if (f.tokens <= kTileRows) {
      TiledMicrokernel<ByteSums<8>>::multiply(f, out);
      return;
    }
    configure_tiles();
    for (int panel = 0; panel < f.panels; panel += 2) {
      if (f.tokens > kAmxRows) {
        multiply_pair<true>(f, panel, out);
      } else {
        multiply_pair<false>(f, panel, out);
      }
    }
    compiler_fence(out);
    for (int token = 0; token < f.tokens; token++) {
      for (int column = 0; column < f.panels * kPanel; column += kLanes) {
        store(out[token] + column, to_float(load<vi>(out[token] + column)));
      }
    }
  }
};

// Attention's products, for a tile of rows and up to four panels. Tiles 0 to 3 hold sums, 4 the
// rows, and 6 and 7 the panels in turn. Steps past a panel's end meet zeros in the rows.
struct AmxProducts {
  static constexpr int kRows = kAmxRows;

  static void begin() { configure_tiles(); }

  template <int P, class Body>
  static GLISK_INLINE void scores(const ByteProduct& f, const Body& body) {
    alignas(64) vi sums[kRows][kTilePanels];
    compiler_fence(f.rows);
    // A tile's number is part of its instructions, so a loop cannot choose it.
#define GLISK_EACH_PANEL(f) \
  f(0, 6);                  \
  if constexpr (P > 1) {    \
    f(1, 7);                \
  }                         \
  if constexpr (P > 2) {    \
    f(2, 6);                \
  }                         \
  if constexpr (P > 3) {    \
    f(3, 7);                \
  }
#define GLISK_START(panel, _) _tile_loadd(panel, f.compensation + kStepBytes * panel, 0)
#define GLISK_ADD(panel, tile)                                                           \
  _tile_loadd(tile, f.panels + panel * f.panel_bytes + step * kStepBytes, kAmxRowBytes); \
  _tile_dpbusd(panel, 4, tile)
#define GLISK_STORE(panel, _) _tile_stored(panel, &sums[0][panel], sizeof sums[0])
    GLISK_EACH_PANEL(GLISK_START)
    for (int step = 0; step < f.steps; step += kAmxRows) {
      _tile_loadd(4, f.rows + kWordBytes * step, f.row_bytes);
      GLISK_EACH_PANEL(GLISK_ADD)
    }
    GLISK_EACH_PANEL(GLISK_STORE)
    compiler_fence(sums);
    for (int r = 0; r < kRows; r++) {
      GLISK_UNROLL
      for (int p = 0; p < P; p++) {
        body(sums[r][p], r, p * kPanel);
      }
    }
  }

  template <int P, class Body>
  static GLISK_INLINE void weighted_sums(const ByteProduct& f, const Body& body) {
    scores<P>(f, body);
  }
};

}  // namespace

extern const KernelSet kAmx = kernel_set<ByteSums, AmxMicrokernel, AmxProducts>("amx");

}  // namespace glisk
