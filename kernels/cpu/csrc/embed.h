// The first stage: item and position rows, then an optional norm, then dropout.
#pragma once

#include "gradients.h"
#include "linear.h"

namespace sasrec {

struct Table {
  const float* data = nullptr;
  Index rows = 0;
  int dim = 0;

  const float* operator[](Index row) const { return data + row * dim; }

  void prefetch(Index row) const {
    for (int f = 0; f < dim + 15; f += 16) __builtin_prefetch((*this)[row] + std::min(f, dim - 1));
  }
};

struct Embeddings {
  Table items, positions;
  Index position_gradient = -1;  // negative where positions are fixed or absent
  Affine norm;
  float scale, eps;
};

class Embed {
  const Embeddings& layers;
  Norm norm;
  Dropout dropout;
  const int32_t *items, *positions;
  const uint32_t* row_ids;

 public:
  // The ids are the tile's own.
  Embed(const Embeddings& embeddings, const Dropout& drop, const int32_t* item_ids,
        const int32_t* position_ids, const uint32_t* tile_row_ids)
      : layers(embeddings),
        norm(embeddings.norm, embeddings.eps),
        dropout(drop),
        items(item_ids),
        positions(position_ids),
        row_ids(tile_row_ids) {}

  Matrix forward(const Tile& tile) {
    if (tile.purpose == Purpose::replay && !norm) return {};
    const int dim = layers.items.dim;
    for (int t = 0; t < tile.tokens; ++t) layers.items.prefetch(items[t]);
    const Matrix x = tile.matrix(dim);
    tile.from_tokens(x, dim, [&](Index t, Index f, int count) {
      const Floats position =
          layers.positions.data ? load_first(layers.positions[positions[t]] + f, count) : Floats{};
      return load_first(layers.items[items[t]] + f, count) * layers.scale + position;
    });
    const Matrix y = norm.forward(tile, x);
    if (dropout) dropout.apply(tile, row_ids, dim, y, y);
    return y;
  }

  // Overwrites `flow`. Pads teach the tables nothing.
  void backward(const Tile& tile, Slot& slot, Matrix flow) const {
    const int dim = layers.items.dim;
    for (int t = 0; t < tile.tokens; ++t) slot.table.prefetch(items[t]);
    if (dropout) dropout.apply(tile, row_ids, dim, flow, flow);
    norm.backward(tile, slot.dense, flow, flow);
    const Matrix by_token = tile.by_token(flow, dim);
    for (int t = 0; t < tile.tokens; ++t) {
      if (!items[t]) continue;
      Floats* const sums = slot.table[items[t]];
      for (int v = 0; v < by_token.stride; ++v) sums[v] += by_token[t][v] * layers.scale;
      if (layers.position_gradient < 0) continue;
      float* const position = slot.dense + layers.position_gradient + Index(positions[t]) * dim;
      for_vectors(dim, [&](Index f, int count) {
        store_first(position + f, load_first(position + f, count) + by_token[t][f / LANES], count);
      });
    }
  }
};

}  // namespace sasrec
