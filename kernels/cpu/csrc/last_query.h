// Attention for each sequence's last query alone, for inference.
//
// Keys and values are never formed. The key projection is folded into the query (its bias shifts all logits
// alike, and drops out), and the value projection is applied after the weighted sum.
#pragma once

#include "functions.h"
#include "linear.h"

namespace sasrec {

// `last` has a token for each of the tile's sequences, and `queried` is its. `keyed` is the tile's.
inline Matrix attend_last(const Tile& tile, const Tile& last, const Affine& qkv, int heads, Matrix queried,
                          Matrix keyed, const float* key_bias) {
  const int dim = qkv.inputs, size = dim / heads;
  const Matrix q = last.matrix(dim), folded = last.matrix(heads * dim);
  linear_forward(last, qkv.rows(0, dim), q, queried);
  for (int head = 0; head < heads; ++head) {
    const Scalars keys = qkv.rows(dim + head * size, size).scalars().transposed();
    last.multiply(folded.from(head * dim), keys, q.from(head * size), {dim, size, last.vectors});
  }

  float* const pooled = tile.arena.zeros<float>(Index(tile.sequences) * heads * dim);
  const float scale = LOG2_E / std::sqrt(float(size));
  for (int s = 0; s < tile.sequences; ++s) {
    const Arena::Scope scope(tile.arena);
    const int from = tile.offsets[s], length = tile.offsets[s + 1] - from;
    const int first = from / LANES, vectors = vectors_for(from + length) - first;
    const Matrix weights = Matrix::take(tile.arena, heads, vectors), keys = keyed.from(0, first);
    const Index stride = folded.stride * LANES;
    multiply_with<Fp32Math>(weights, {folded.floats(0) + s, dim * stride, stride}, keys,
                            {heads, dim, vectors}, {});
    for (int head = 0; head < heads; ++head) {
      Floats* const row = weights[head];
      Floats tops = splat(-INF), sum = {};
      for (int v = 0; v < vectors; ++v) {
        const int token = (first + v) * LANES;
        const Floats logits = row[v] * scale + (key_bias ? load(key_bias + token) * LOG2_E : Floats{});
        row[v] = Words(lane_numbers() + token - from) < uint32_t(length) ? logits : splat(-INF);
        tops = max(tops, row[v]);
      }
      float top = tops[0];
      for (int lane = 1; lane < LANES; ++lane) top = std::max(top, tops[lane]);
      for (int v = 0; v < vectors; ++v) sum += row[v] = exp2_nonpositive(row[v] - top);
      const float inverse = 1 / sum_lanes(sum);
      for (int v = 0; v < vectors; ++v) row[v] *= inverse;
    }
    add_dots_with<Fp32Math>({pooled + Index(s) * heads * dim, dim}, weights, heads, keys, dim, vectors);
  }

  last.from_tokens(folded, heads * dim, [&](Index s, Index f, int count) {
    return load_first(pooled + s * heads * dim + f, count);
  });
  for (int head = 0; head < heads; ++head) {
    linear_forward(last, qkv.rows(2 * dim + head * size, size), q.from(head * size), folded.from(head * dim));
  }
  return q;
}

}  // namespace sasrec
