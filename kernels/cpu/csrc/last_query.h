// Attention for each sequence's last query alone, for inference.
//
// Keys and values are never formed. The key projection is folded into the query (its bias shifts all logits
// alike, and drops out), and the value projection is applied after the weighted sum.
#pragma once

#include "functions.h"
#include "linear.h"

namespace sasrec {

// pooled[head] = the sum of `keys` by weights[head], which are zero but for tokens first..first + length.
inline void pool(Arena& arena, float* pooled, Matrix weights, int heads, Matrix keys, int dim, int first,
                 int length) {
  const int vectors = vectors_for(first + length);
  const auto sum_up = [&](Matrix rows) {
    std::fill_n(pooled, Index(heads) * dim, 0.f);
    add_dots_with<Fp32Math>({pooled, dim}, weights, heads, rows, dim, vectors);
  };
  sum_up(keys);
  FiniteCheck check;
  for_vectors(Index(heads) * dim, [&](Index f, int count) { check.see(load_first(pooled + f, count)); });
  if (!check.failed()) return;
  // It may be a neighbour's NaN, which a weight of zero lets through.
  const Matrix own = Matrix::zeros(arena, dim, vectors);
  for (int f = 0; f < dim; ++f) std::copy_n(keys.floats(f) + first, length, own.floats(f) + first);
  sum_up(own);
}

// `last` has a token for each of the tile's sequences, and `queried` is its. `keyed` is the tile's.
inline Matrix attend_last(const Tile& tile, const Tile& last, const Affine& qkv, int heads, int span,
                          Matrix queried, Matrix keyed, const float* key_bias) {
  const int dim = qkv.inputs, size = dim / heads;
  const Matrix q = last.matrix(dim), folded = last.matrix(heads * dim);
  linear_forward(last, qkv.rows(0, dim), q, queried);
  for (int head = 0; head < heads; ++head) {
    const Scalars keys = qkv.rows(dim + head * size, size).scalars().transposed();
    last.multiply(folded.from(head * dim), keys, q.from(head * size), {dim, size, last.vectors});
  }

  float* const pooled = tile.arena.take<float>(Index(tile.sequences) * heads * dim);
  const float scale = LOG2_E / std::sqrt(float(size));
  for (int s = 0; s < tile.sequences; ++s) {
    const Arena::Scope scope(tile.arena);
    const int length = std::min(span, tile.offsets[s + 1] - tile.offsets[s]);
    const int from = tile.offsets[s + 1] - length;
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
    pool(tile.arena, pooled + Index(s) * heads * dim, weights, heads, keys, dim, from % LANES, length);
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
