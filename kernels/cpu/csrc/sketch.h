// An item table in bf16, which says from half the bytes which items cannot beat a score. One user's top-k is
// bound by reading the table, and with this it reads few of the exact rows.
#pragma once

#include "embed.h"

namespace sasrec {

// Items 1, 2, ... are in lanes. A group of LANES items has a vector of their norms, then one for each two
// features, with the upper half of either's bits.
class Sketch {
  const uint32_t* words;
  const float* state;
  int dim;
  float slack;

  static Index group_size(int dim) { return (1 + divide_up(dim, 2)) * LANES; }

  // With a floor, so that two norms times the slack never underflow.
  static float norm(const float* row, int dim) {
    double square = 0;
    for (int f = 0; f < dim; ++f) square += double(row[f]) * row[f];
    return float(std::sqrt(square)) + 0x1p-50f;
  }

 public:
  static Index size(Table table) { return divide_up(table.rows - 1, LANES) * group_size(table.dim); }

  static void draw(Table table, Array<int32_t> out) {
    std::fill_n(out.exactly(size(table), "the sketch's size"), out.size, 0);
    const auto bits = [](float x) { return Words(splat(x))[0]; };
    for (Index item = 1; item < table.rows; ++item) {
      const float* const row = table[item];
      int32_t* word = &out[(item - 1) / LANES * group_size(table.dim) + (item - 1) % LANES];
      *word = int32_t(bits(norm(row, table.dim)));
      for (int f = 0; f < table.dim; f += 2)
        *(word += LANES) =
            int32_t((bits(row[f]) & 0xFFFF0000) | (f + 1 < table.dim ? bits(row[f + 1]) >> 16 : 0));
    }
  }

  // Each number is off by under 2^-7 of itself. The rest of the slack is for the rounding of both sums.
  Sketch(const int32_t* drawn, const float* user, int width)
      : words(as_words(drawn)),
        state(user),
        dim(width),
        slack(norm(user, dim) * (0x1p-7f + (dim + 4) * 0x1p-22f)) {}

  explicit operator bool() const { return words; }

  // One bit for each item of the group that may score above `bar`, once `extra` is added.
  ALWAYS_INLINE unsigned contenders(Index group, Floats extra, float bar) const {
    const uint32_t* word = words + group * group_size(dim);
    Floats sums[4] = {Floats(load(word)) * slack};
    for (int f = 0; f < dim; f += 2) {
      // The first feature keeps the second's bits below its own, which is within its error.
      const Words pair = load(word += LANES);
      sums[0] = std::exchange(sums[1], sums[0] + Floats(pair) * state[f]);
      if (f + 1 < dim) sums[2] = std::exchange(sums[3], sums[2] + Floats(pair << 16) * state[f + 1]);
    }
    const Floats most = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    // A bound that is not finite rules nothing out.
    return lanes_above(most - most == 0 ? most + extra : splat(INF), splat(bar));
  }
};

}  // namespace sasrec
