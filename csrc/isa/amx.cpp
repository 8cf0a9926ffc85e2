// x86 with AMX, whose tiles take the 8-bit linear layers: Xeons since Sapphire Rapids.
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
  static constexpr int kValueBytes = 1;
  static constexpr int kTokens = 2 * kAmxRows;

  // Writes the integer sums of one or two tiles of tokens, with two panels from `panel` on. An odd
  // last panel is taken twice. Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
  template <bool TwoTiles>
  static void multiply_pair(const StripArgs& f, int panel, StripRow* out) {
    const int other = min(panel + 1, f.panels - 1);
    const char* left = f.weights + panel * f.panel_bytes;
    const char* right = f.weights + other * f.panel_bytes;
    const char* ahead = f.ahead + (f.whole_strip_ahead ? panel * f.panel_bytes : 0);
    const int ahead_bytes = f.whole_strip_ahead ? 2 * kAmxBytes : (panel == 0 ? kAmxBytes : 0);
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
      for (const char* end = ahead + ahead_bytes; ahead < end; ahead += kCacheLine) {
        __builtin_prefetch(ahead, 0, 2);
      }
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
      TiledMicrokernel<W8A8Sums>::multiply(f, out);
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

}  // namespace

extern const KernelSet kAmx = kernel_set<AmxMicrokernel>("amx");

}  // namespace glisk
