// The first stage: an item's row plus one row of each small table, then an optional norm, then dropout.
#pragma once

#include "gradients.h"
#include "linear.h"

namespace sasrec {

struct Table {
  const float* data = nullptr;
  Index rows = 0;
  int dim = 0;

  const float* operator[](Index row) const { return data + row * dim; }

  void prefetch(Index row) const { prefetch_row((*this)[row], dim); }
  void fetch(Index row) const { fetch_row((*this)[row], dim); }
};

// A small table that one of the events' columns indexes, such as their position.
struct ColumnTable {
  Table table;     // may be absent
  Index gradient;  // negative where the table is fixed
};

struct Embeddings {
  Table items;
  std::vector<ColumnTable> columns;
  Affine norm;
  float scale, eps;
};

class Embed {
  struct Lookup : ColumnTable {
    const int32_t* ids;

    ALWAYS_INLINE Floats read(Index t, Index f, int n) const { return load_first(table[ids[t]] + f, n); }
  };

  const Embeddings& layers;
  Norm norm;
  Dropout dropout;
  const int32_t* items;
  const uint32_t* row_ids;
  Lookup* lookups;
  int lookup_count = 0;

 public:
  // The items and row ids are the tile's own; `columns` are the batch's.
  Embed(const Tile& tile, const Embeddings& embeddings, const Dropout& drop, const int32_t* item_ids,
        const std::vector<Ids>& columns, const uint32_t* tile_row_ids)
      : layers(embeddings),
        norm(embeddings.norm, embeddings.eps),
        dropout(drop),
        items(item_ids),
        row_ids(tile_row_ids),
        lookups(tile.arena.take<Lookup>(columns.size())) {
    for (size_t c = 0; c < columns.size(); ++c) {
      if (layers.columns[c].table.data)
        lookups[lookup_count++] = {layers.columns[c], tile.gather(columns[c].data)};
    }
  }

  Matrix forward(const Tile& tile) {
    if (tile.purpose == Purpose::replay && !norm) return {};
    const int dim = layers.items.dim;
    for (int t = 0; t < tile.tokens; ++t) layers.items.fetch(items[t]);
    for (int c = 0; c < lookup_count; ++c) {
      for (int t = 0; t < tile.tokens; ++t) lookups[c].table.fetch(lookups[c].ids[t]);
    }
    const Matrix x = tile.matrix(dim);
    // The first small table shares the items' transposition. A loop over them all in there is slower.
    const Lookup first = lookup_count ? lookups[0] : Lookup{};
    tile.from_tokens(
        x, dim,
        [first, table = layers.items, ids = items, scale = layers.scale](Index t, Index f, int count) {
          const Floats added = first.table.data ? first.read(t, f, count) : Floats{};
          return load_first(table[ids[t]] + f, count) * scale + added;
        });
    for (int c = 1; c < lookup_count; ++c) add_rows(tile, lookups[c], x);
    const Matrix y = norm.forward(tile, x);
    if (dropout) dropout.apply(tile, row_ids, dim, y, y);
    return y;
  }

  // Overwrites `flow`. Pads teach the tables nothing.
  void backward(const Tile& tile, Slot& slot, Matrix flow) const {
    const int dim = layers.items.dim;
    if (dropout) dropout.apply(tile, row_ids, dim, flow, flow);
    norm.backward(tile, slot.dense, flow, flow);
    const Matrix by_token = tile.by_token(flow, dim);
    for (int t = 0; t < tile.tokens; ++t) slot.table.fetch(items[t]);
    for (int t = 0; t < tile.tokens; ++t) {
      if (!items[t]) continue;
      Floats* const sums = slot.table[items[t]];
      for (int v = 0; v < by_token.stride; ++v) sums[v] += by_token[t][v] * layers.scale;
    }
    for (int c = 0; c < lookup_count; ++c) {
      const Lookup lookup = lookups[c];
      for (int t = 0; t < tile.tokens && lookup.gradient >= 0; ++t) {
        if (!items[t]) continue;
        float* const row = slot.dense + lookup.gradient + Index(lookup.ids[t]) * dim;
        for_vectors(dim, [&](Index f, int count) {
          store_first(row + f, load_first(row + f, count) + by_token[t][f / LANES], count);
        });
      }
    }
  }

 private:
  static void add_rows(const Tile& tile, const Lookup& lookup, Matrix x) {
    const Arena::Scope scope(tile.arena);
    const int dim = lookup.table.dim;
    const Matrix rows = tile.matrix(dim);
    tile.from_tokens(rows, dim, [&](Index t, Index f, int count) { return lookup.read(t, f, count); });
    tile.for_cells(dim, [=](int f, int v) { x[f][v] += rows[f][v]; });
  }
};

}  // namespace sasrec
