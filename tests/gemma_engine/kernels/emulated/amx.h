// The AMX instructions that the kernels use, from Intel's manual. They abort where the CPU would fault.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>

namespace emulated {

struct Config {
  uint8_t palette, reserved[15];
  uint16_t bytes[16];
  uint8_t rows[16];
};

inline thread_local Config config;
inline thread_local uint8_t tiles[8][16][64];

inline float from_bf16(const uint8_t* from) {
  float value = 0;
  std::memcpy(reinterpret_cast<char*>(&value) + 2, from, 2);
  return value;
}

// sums[row][column] takes in each four bytes of a's row with the same four of b's column.
template <class Sum, class Add>
void multiply(int sums, int a, int b, Add add) {
  assert(config.palette == 1 && sums != a && sums != b && a != b);
  assert(config.rows[sums] == config.rows[a] && config.bytes[sums] == config.bytes[b]);
  assert(config.bytes[a] == 4 * config.rows[b]);
  for (int row = 0; row < config.rows[sums]; ++row) {
    for (int k = 0; k < config.rows[b]; ++k) {
      for (int column = 0; column < config.bytes[sums]; column += 4) {
        add(*reinterpret_cast<Sum*>(&tiles[sums][row][column]), &tiles[a][row][4 * k], &tiles[b][k][column]);
      }
    }
  }
}

}  // namespace emulated

inline void _tile_loadconfig(const void* from) {
  std::memcpy(&emulated::config, from, sizeof emulated::config);
  for (int i = 0; i < 16; ++i) assert(emulated::config.bytes[i] <= 64 && emulated::config.rows[i] <= 16);
  std::memset(emulated::tiles, 0, sizeof emulated::tiles);
}

inline void _tile_release() { emulated::config = {}; }

inline void _tile_zero(int tile) { std::memset(emulated::tiles[tile], 0, sizeof *emulated::tiles); }

inline void _tile_loadd(int tile, const void* from, long stride) {
  assert(emulated::config.rows[tile]);
  for (int row = 0; row < emulated::config.rows[tile]; ++row) {
    std::memcpy(emulated::tiles[tile][row], static_cast<const char*>(from) + row * stride,
                emulated::config.bytes[tile]);
  }
}

inline void _tile_stored(int tile, void* to, long stride) {
  assert(emulated::config.rows[tile]);
  for (int row = 0; row < emulated::config.rows[tile]; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, emulated::tiles[tile][row],
                emulated::config.bytes[tile]);
  }
}

inline void _tile_dpbsud(int sums, int a, int b) {
  emulated::multiply<int32_t>(sums, a, b, [](int32_t& sum, const uint8_t* x, const uint8_t* y) {
    for (int i = 0; i < 4; ++i) sum += int8_t(x[i]) * y[i];
  });
}

inline void _tile_dpbf16ps(int sums, int a, int b) {
  emulated::multiply<float>(sums, a, b, [](float& sum, const uint8_t* x, const uint8_t* y) {
    for (int i : {0, 2}) sum += emulated::from_bf16(x + i) * emulated::from_bf16(y + i);
  });
}
