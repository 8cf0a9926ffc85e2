// AMX's instructions in scalar code. As on the processor, tiles cannot be used until they are
// configured, and they have the shapes that the configuration gives.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx_model {

static thread_local uint8_t config[64];
static thread_local uint8_t tiles[8][16][64];

static int rows(int tile) { return config[48 + tile]; }
static int row_bytes(int tile) { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }

static void require(bool condition) {
  if (!condition) {
    abort();
  }
}

static void require_usable(int tile) {
  require(config[0] == 1 && rows(tile) > 0 && rows(tile) <= 16 && row_bytes(tile) <= 64);
}

static void load_config(const void* from) { memcpy(config, from, sizeof config); }
static void store_config(void* to) { memcpy(to, config, sizeof config); }

static void load(int tile, const void* from, size_t stride) {
  require_usable(tile);
  for (int row = 0; row < rows(tile); row++) {
    memcpy(tiles[tile][row], static_cast<const char*>(from) + row * stride, row_bytes(tile));
  }
}

static void store(int tile, void* to, size_t stride) {
  require_usable(tile);
  for (int row = 0; row < rows(tile); row++) {
    memcpy(static_cast<char*>(to) + row * stride, tiles[tile][row], row_bytes(tile));
  }
}

// sums += a * b, where a is unsigned and b is signed.
static void multiply(int sums, int a, int b) {
  require(sums != a && sums != b && a != b);
  require(rows(sums) == rows(a) && row_bytes(a) == 4 * rows(b) && row_bytes(sums) == row_bytes(b));
  for (int row = 0; row < rows(sums); row++) {
    auto* words = reinterpret_cast<int32_t*>(tiles[sums][row]);
    for (int k = 0; k < row_bytes(a); k++) {
      for (int column = 0; column < row_bytes(sums) / 4; column++) {
        words[column] += tiles[a][row][k] * int8_t(tiles[b][k / 4][4 * column + k % 4]);
      }
    }
  }
}

}  // namespace amx_model

#undef _tile_loadconfig
#undef _tile_storeconfig
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _tile_loadconfig amx_model::load_config
#define _tile_storeconfig amx_model::store_config
#define _tile_loadd amx_model::load
#define _tile_stored amx_model::store
#define _tile_dpbusd amx_model::multiply
