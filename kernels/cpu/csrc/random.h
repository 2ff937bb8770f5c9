// Counter-based random numbers: the same bits as ops/definition/counters.py, which explains them.
#pragma once

#include <cmath>

#include "tile.h"

namespace sasrec {

constexpr int NEGATIVES_SITE = 0, EMBEDDING_SITE = 1, FIRST_BLOCK_SITE = 2, SITES_A_BLOCK = 4;
constexpr uint32_t HEAD_STRIDE = 1u << 16, COLUMN_STEP = 0x9E3779B9u;

// All of mix but its last step, which changes only the low 16 bits.
template <class T>
ALWAYS_INLINE T mix_high_half(T x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  return (x ^ (x >> 13)) * 0xC2B2AE35u;
}

template <class T>
ALWAYS_INLINE T mix(T x) {
  x = mix_high_half(x);
  return x ^ (x >> 16);
}

class Draws {
  uint64_t key;

 public:
  Draws(int64_t step_key, int site) : key(uint64_t(step_key) + uint64_t(site) + 0x9E3779B97F4A7C15u) {
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9u;
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBu;
    key ^= key >> 31;
  }

  // A draw is mix(row(id) + column * COLUMN_STEP).
  template <class T>
  ALWAYS_INLINE T row(T id) const {
    return mix(mix(id ^ uint32_t(key)) + uint32_t(key >> 32));
  }
};

struct Dropout {
  Draws draws;
  uint32_t threshold;
  float scale;

  Dropout(double rate, int64_t key, int site)
      : draws(key, site),
        threshold(uint32_t(std::min(std::nearbyint(rate * 0x1p24) * 256, 0x1p32 - 1))),
        scale(float(1 / (1 - rate))) {}

  explicit operator bool() const { return threshold || scale != 1; }

  ALWAYS_INLINE Floats select(Words counter, Floats kept, Floats dropped) const {
    // mix(counter) >= threshold. The low half counts only where the high half is the threshold's.
    return (mix_high_half(counter) ^ (threshold >> 16)) >= threshold ? kept : dropped;
  }

  // Calls body(row, vector, factor) on every cell; the factor is 0 or `scale`. Row ids are the tile's own.
  template <class Body>
  ALWAYS_INLINE void for_cells(const Tile& tile, const uint32_t* row_ids, int rows, Body body) const {
    if (!*this) return tile.for_cells(rows, [&](int row, int v) { body(row, v, splat(1)); });
    const Arena::Scope scope(tile.arena);
    Words* const hashed = tile.arena.take<Words>(tile.vectors);
    for (int v = 0; v < tile.vectors; ++v) hashed[v] = draws.row(load(row_ids + v * LANES));
    const Dropout self = *this;
    tile.for_cells(rows, [&](int row, int v) {
      body(row, v, self.select(hashed[v] + uint32_t(row) * COLUMN_STEP, splat(self.scale), Floats{}));
    });
  }

  // out = addend + dropout(x). The addend may be absent, and `out` may be x.
  void apply(const Tile& tile, const uint32_t* row_ids, int rows, Matrix out, Matrix x,
             Matrix addend = {}) const {
    if (addend) {
      for_cells(tile, row_ids, rows,
                [=](int r, int v, Floats factor) { out[r][v] = addend[r][v] + x[r][v] * factor; });
    } else {
      for_cells(tile, row_ids, rows, [=](int r, int v, Floats factor) { out[r][v] = x[r][v] * factor; });
    }
  }
};

}  // namespace sasrec
