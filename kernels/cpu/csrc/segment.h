// How attention cuts up a tile: into segments of whole sequences, and each of those into panels of queries.
#pragma once

#include "tile.h"

namespace sasrec {

// One long sequence, or several short ones that fit a vector together. Its tokens have places in vectors of
// its own. The spare lanes come first, where queries have the fewest keys and wasted lanes are cheapest.
struct Segment {
  Ints starts;  // in each lane, the first place of that lane's sequence
  int first;    // token of the tile
  int spare, vectors;

  // Its places of vector v in `rows` of the tile, where spare lanes read as 0 and are not written.
  struct Column {
    float* data;
    Index stride;
    int skipped;

    ALWAYS_INLINE Floats get(int row) const { return load_last(data + row * stride, skipped); }
    ALWAYS_INLINE void set(int row, Floats x) const { store_last(data + row * stride, x, skipped); }
  };

  int token(int place) const { return first + place - spare; }
  Column column(Matrix rows, int v) const {
    return {rows.floats(0) + token(std::max(spare, v * LANES)), rows.stride * LANES, v ? 0 : spare};
  }

  // Sequences share a segment for as long as they have at most `room` tokens together. Gives how many there
  // are.
  static int cut(const Tile& tile, int room, Segment* segments) {
    int count = 0;
    for (int s = 0, end; s < tile.sequences; s = end) {
      const int first = tile.offsets[s];
      for (end = s + 1; end < tile.sequences && tile.offsets[end + 1] - first <= room;) ++end;
      const int tokens = tile.offsets[end] - first, vectors = vectors_for(tokens),
                spare = vectors * LANES - tokens;
      Ints starts = spare + Ints{};
      while (++s < end) {
        const int start = spare + tile.offsets[s] - first;
        starts = lane_numbers() >= start ? start + Ints{} : starts;
      }
      segments[count++] = {starts, first, spare, vectors};
    }
    return count;
  }
};

// The queries in some vectors of a segment, for one head, and the keys that they meet: the places from
// `oldest` on. Its column c, which is vector first + c, needs only those up to its own end.
struct Panel {
  static constexpr int MOST_VECTORS = BLOCK_VECTORS;

  const Segment& segment;
  int head, first, vectors, oldest;

  int end(int c) const { return (first + c + 1) * LANES; }
  int keys(int c) const { return end(c) - oldest; }
  int keys() const { return keys(vectors - 1); }

  // Calls body(first key, keys, first column that sees them) on each step of the staircase, counting keys
  // from the oldest.
  template <class Body>
  void for_stairs(Body body) const {
    body(0, keys(0), 0);
    for (int c = 1; c < vectors; ++c) body(keys(c - 1), LANES, c);
  }

  // A query sees at most `span` keys. The oldest is a multiple of `step`, and so may be one that none sees.
  template <class Body>
  static void for_all(const Segment& segment, int head, int span, int step, Body body) {
    // The narrow panel, if any, comes first, where keys are few.
    for (int first = 0, width = (segment.vectors - 1) % MOST_VECTORS + 1; first < segment.vectors;) {
      body(Panel{segment, head, first, width,
                 std::max(segment.spare, first * LANES - span + 1) / step * step});
      first += width, width = MOST_VECTORS;
    }
  }
};

}  // namespace sasrec
