// Causal attention within a tile's sequences.
//
// Queries are in lanes and keys in rows, so a softmax needs no sums across lanes. A panel of queries meets
// all of its keys at once, which takes memory linear in length, and only the blocks on or below the diagonal.
//
// Short sequences share a vector, and give each other's keys a weight of zero. Zero times a NaN is a NaN, so a
// pass whose result is not finite runs again with every sequence on its own.
#pragma once

#include "functions.h"
#include "random.h"

namespace sasrec {

// One long sequence, or several short ones that fit a vector together. Its first vector is the partly filled
// one, as those queries have the fewest keys: wasted lanes are cheapest there.
struct Segment {
  Ints starts;  // in each lane, the first token of that lane's sequence
  int first, tokens, vectors;

  int begin(int v) const { return v ? end(v - 1) : 0; }
  int end(int v) const { return tokens - (vectors - 1 - v) * LANES; }
  int count(int v) const { return end(v) - begin(v); }
};

class Attention {
  static constexpr int PANEL_VECTORS = REGISTERS == 32 ? 4 : 3;
  // The most weights that a tile keeps for backward. Past it they are recomputed.
  static constexpr Index MOST_KEPT = 1 << 20;

  // Vectors first..first + vectors of a segment, for one head.
  struct Panel {
    const Segment& segment;
    int head, first, vectors;

    int keys() const { return segment.end(first + vectors - 1); }

    // Calls body(first key, keys, first column that sees them) on each step of the staircase.
    template <class Body>
    void for_stairs(Body body) const {
      body(0, segment.end(first), 0);
      for (int c = 1; c < vectors; ++c) body(segment.begin(first + c), LANES, c);
    }
  };

  // exp(logit - its query's largest), negated where dropped, and for each query 1 / their sum.
  struct Weights {
    Matrix values;
    Floats* inverse_sums;
  };

  int heads, size;
  Dropout dropout;
  const uint32_t* row_ids;
  const float* key_bias;
  Matrix q, k, v;
  bool folded = false;
  Segment* segments = nullptr;
  int segment_count = 0;
  Weights* kept = nullptr;

 public:
  Attention(int head_count, int head_size, const Dropout& drop, const uint32_t* tile_row_ids,
            const float* tile_bias)
      : heads(head_count), size(head_size), dropout(drop), row_ids(tile_row_ids), key_bias(tile_bias) {}

  // Given `keyed`, which is then both keys and values (see fold.h), `qkv` is q alone, and the result has one
  // more row: the sum of each query's probabilities after dropout.
  Matrix forward(const Tile& tile, Matrix qkv, Matrix keyed = {}) {
    folded = bool(keyed);
    q = qkv, k = folded ? keyed : qkv.from(heads * size), v = folded ? keyed : qkv.from(2 * heads * size);
    cut_into_segments(tile, LANES);
    if (tile.purpose == Purpose::replay) return {};
    if (tile.purpose == Purpose::training) reserve_weights(tile);
    return attend(tile);
  }

  // The gradients of q, k and v, stacked, in new scratch. If folded, k's and v's are summed.
  Matrix backward(const Tile& tile, Matrix dout) const {
    const int parts = folded ? 1 : 2, dim = heads * size;
    const Matrix dqkv = tile.matrix((1 + parts) * dim);
    clear_spare_lanes(tile, dqkv, (1 + parts) * dim);
    const Weights* next = kept;
    FiniteCheck check;
    for_heads([&](const Segment& segment, int head) {
      const Arena::Scope scope(tile.arena);
      const Matrix dk = Matrix::zeros(tile.arena, parts * size, segment.vectors | 1);
      const Matrix dv = folded ? dk : dk.from(size);
      for_panels(segment, head, [&](const Panel& panel) {
        const Arena::Scope panel_scope(tile.arena);
        const Weights weights = kept ? *next++ : take_weights(tile, panel);
        if (!kept) weigh(tile, panel, weights, {}, nullptr);
        backward_panel(tile, panel, weights, dout, dqkv, dk, dv, check);
      });
      for (int part = 0; part < parts; ++part) {
        for (int c = 0; c < segment.vectors; ++c)
          copy_out(dqkv.from((1 + part) * dim + head * size), size, segment, c, dk.from(part * size, c),
                   splat(1), check);
      }
    });
    return may_have_spread(tile, check) ? apart(tile).backward(tile, dout) : dqkv;
  }

 private:
  Matrix attend(const Tile& tile) const {
    const Matrix out = tile.matrix(heads * size + folded);
    clear_spare_lanes(tile, out, heads * size + folded);
    const Weights* next = kept;
    FiniteCheck check;
    for_heads([&](const Segment& segment, int head) {
      for_panels(segment, head, [&](const Panel& panel) {
        const Arena::Scope scope(tile.arena);
        const Matrix used = take_pairs(tile, panel);
        const Weights weights = kept ? *next++ : Weights{used, tile.arena.take<Floats>(panel.vectors)};
        const Matrix mixed = Matrix::take(tile.arena, size + 1, panel.vectors);
        weigh(tile, panel, weights, used, mixed[size]);
        mix_rows(tile, panel, mixed, v, used);
        for (int c = 0; c < panel.vectors; ++c) {
          copy_out(out.from(head * size), size + folded, segment, panel.first + c, mixed.from(0, c),
                   weights.inverse_sums[c] * dropout.scale, check);
        }
      });
    });
    return may_have_spread(tile, check) ? apart(tile).attend(tile) : out;
  }

  bool may_have_spread(const Tile& tile, FiniteCheck check) const {
    return segment_count < tile.sequences && check.failed();
  }

  Attention apart(const Tile& tile) const {
    Attention alone = *this;
    alone.kept = nullptr;
    alone.cut_into_segments(tile, -1);
    return alone;
  }

  float logit_scale() const { return 1 / std::sqrt(float(size)); }

  // A key that stands for many is exempt from dropout, and so from its scale.
  bool exempt(const Segment& segment, int key) const { return key_bias && key_bias[segment.first + key] > 0; }

  // Sequences share a segment for as long as they have at most `room` tokens together.
  void cut_into_segments(const Tile& tile, int room) {
    segments = tile.arena.take<Segment>(tile.sequences), segment_count = 0;
    for (int s = 0; s < tile.sequences;) {
      Segment segment{Ints{}, tile.offsets[s], 0, 0};
      for (++s; s < tile.sequences && tile.offsets[s + 1] - segment.first <= room; ++s) {
        const int start = tile.offsets[s] - segment.first;
        segment.starts = lane_numbers() >= start ? start + Ints{} : segment.starts;
      }
      segment.tokens = tile.offsets[s] - segment.first;
      segment.vectors = vectors_for(segment.tokens);
      segments[segment_count++] = segment;
    }
  }

  template <class Body>
  void for_heads(Body body) const {
    for (int s = 0; s < segment_count; ++s) {
      for (int head = 0; head < heads; ++head) body(segments[s], head);
    }
  }

  template <class Body>
  static void for_panels(const Segment& segment, int head, Body body) {
    // The narrow panel, if any, comes first, where keys are few.
    for (int first = 0, width = (segment.vectors - 1) % PANEL_VECTORS + 1; first < segment.vectors;) {
      body(Panel{segment, head, first, width});
      first += width, width = PANEL_VECTORS;
    }
  }

  // [key][query]. It is read by columns, which an odd stride spreads over the whole cache.
  static Matrix take_pairs(const Tile& tile, const Panel& panel) {
    return Matrix::take(tile.arena, panel.keys(), panel.vectors | 1);
  }

  static Weights take_weights(const Tile& tile, const Panel& panel) {
    return {take_pairs(tile, panel), tile.arena.take<Floats>(panel.vectors)};
  }

  void reserve_weights(const Tile& tile) {
    Index panels = 0, cells = 0;
    for_heads([&](const Segment& segment, int head) {
      for_panels(segment, head,
                 [&](const Panel& panel) { ++panels, cells += panel.keys() * panel.vectors * LANES; });
    });
    if (cells > MOST_KEPT) return;
    Weights* next = kept = tile.arena.take<Weights>(panels);
    for_heads([&](const Segment& segment, int head) {
      for_panels(segment, head, [&](const Panel& panel) { *next++ = take_weights(tile, panel); });
    });
  }

  static void clear_spare_lanes(const Tile& tile, Matrix x, int rows) {
    if (tile.tokens % LANES == 0) return;
    for (int row = 0; row < rows; ++row) x[row][tile.vectors - 1] = Floats{};
  }

  // A head's features of a segment's tokens, as [feature][token].
  Scalars scalars(Matrix x, const Panel& panel) const {
    return x.scalars().from(panel.head * size, panel.segment.first);
  }

  Matrix copy_in(const Tile& tile, const Panel& panel, Matrix x, int rows, float scale) const {
    const Matrix aligned = Matrix::take(tile.arena, rows, panel.vectors);
    for (int c = 0; c < panel.vectors; ++c) {
      const Scalars source = scalars(x, panel).from(0, panel.segment.begin(panel.first + c));
      const int count = panel.segment.count(panel.first + c);
      for (int f = 0; f < rows; ++f)
        aligned[f][c] = load_first(source.data + f * source.row_stride, count) * scale;
    }
    return aligned;
  }

  static void copy_out(Matrix target, int rows, const Segment& segment, int vector, Matrix column,
                       Floats scale, FiniteCheck& check) {
    const int token = segment.first + segment.begin(vector), count = segment.count(vector);
    FiniteCheck own = check;  // which no store can reach, so it stays in a register
    for (int f = 0; f < rows; ++f)
      store_first(target.floats(f) + token, own.see(column[f][0] * scale), count);
    check = own;
  }

  // products[key][query] = x[key] . lanes[query], plus shift[query] if there is one
  void compare_rows(const Tile& tile, const Panel& panel, Matrix products, Matrix x, Matrix lanes,
                    Floats* shift = nullptr) const {
    panel.for_stairs([&](int key, int keys, int c) {
      const Scalars rows = scalars(x, panel).transposed().from(key, 0);
      const Start start{nullptr, Matrix{shift ? shift + c : nullptr, 0}};
      tile.multiply(products.from(key, c), rows, lanes.from(0, c), {keys, size, panel.vectors - c}, start);
    });
  }

  // mixed[feature][query] = the sum over keys of x[key] shares[key][query]
  void mix_rows(const Tile& tile, const Panel& panel, Matrix mixed, Matrix x, Matrix shares) const {
    panel.for_stairs([&](int key, int keys, int c) {
      const Start start{nullptr, c ? mixed.from(0, c) : Matrix{}};
      const Scalars rows = scalars(x, panel).from(0, key);
      tile.multiply(mixed.from(0, c), rows, shares.from(key, c), {size, keys, panel.vectors - c}, start);
    });
  }

  // Fills `weights`, then `used` (which may be absent, or the same memory) with those that dropout keeps,
  // and `used_sums` with each query's sum of those.
  void weigh(const Tile& tile, const Panel& panel, Weights weights, Matrix used, Floats* used_sums) const {
    const Arena::Scope scope(tile.arena);
    const Segment& segment = panel.segment;
    const Matrix logits = used ? used : weights.values;
    compare_rows(tile, panel, logits, k, copy_in(tile, panel, q, size, logit_scale() * LOG2_E));
    for (int c = 0; c < panel.vectors; ++c) {
      const int begin = segment.begin(panel.first + c), end = segment.end(panel.first + c);
      if (key_bias) {
        for (int key = 0; key < end; ++key) logits[key][c] += key_bias[segment.first + key] * LOG2_E;
      }
      for (int key = begin; key < end; ++key) {
        const Floats causal = lane_numbers() >= key - begin ? logits[key][c] : splat(-INF);
        logits[key][c] = segment.starts <= key ? causal : splat(-INF);
      }
      const Matrix in = logits.from(0, c), values = weights.values.from(0, c);
      const Matrix survivors = used ? used.from(0, c) : Matrix{};
      const Floats top = column_max(in, end);
      Floats sum = {}, used_sum = {};
      if (dropout) {
        const Dropout drop = dropout;
        const Words columns = uint32_t(panel.head) * HEAD_STRIDE - Words(segment.starts);
        Words counter = drop.draws.row(load(row_ids + segment.first + begin)) + columns * COLUMN_STEP;
        for (int key = 0; key < end; ++key, counter += COLUMN_STEP) {
          const Floats weight = exp2_nonpositive(in[key][0] - top);
          const bool whole = exempt(segment, key);
          const Floats marked = whole ? weight : drop.select(counter, weight, -weight);
          sum += weight;
          values[key][0] = marked;
          if (survivors) used_sum += survivors[key][0] = whole ? weight / drop.scale : max(Floats{}, marked);
        }
      } else {
        for (int key = 0; key < end; ++key) {
          const Floats weight = exp2_nonpositive(in[key][0] - top);
          sum += weight;
          values[key][0] = in[key][0] = weight;
        }
      }
      weights.inverse_sums[c] = 1 / sum;
      if (used) used_sums[c] = dropout ? used_sum : sum;
    }
  }

  void backward_panel(const Tile& tile, const Panel& panel, Weights weights, Matrix dout, Matrix dq,
                      Matrix dk, Matrix dv, FiniteCheck& check) const {
    const Segment& segment = panel.segment;
    const Matrix dlogits = take_pairs(tile, panel);
    // The logits' scale goes in here, and so reaches the gradients of both queries and keys.
    const Matrix upstream = copy_in(tile, panel, dout, size + folded, logit_scale());
    compare_rows(tile, panel, dlogits, v, upstream, folded ? upstream[size] : nullptr);

    // The keys' and values' gradients sum over queries, so they need keys in lanes.
    const int first_query = segment.begin(panel.first), queries = panel.keys() - first_query;
    const Matrix probs_by_key = Matrix::take(tile.arena, queries, (panel.first + panel.vectors) | 1);
    const Matrix dlogits_by_key = Matrix::take(tile.arena, queries, probs_by_key.stride);
    for (int c = 0; c < panel.vectors; ++c) {
      const int vector = panel.first + c, row = segment.begin(vector) - first_query,
                rows = segment.count(vector);
      const Matrix values = weights.values.from(0, c), slopes = dlogits.from(0, c);
      const Floats inverse_sum = weights.inverse_sums[c], kept_scale = inverse_sum * dropout.scale;
      const auto probability = [&](int key) {
        return max(Floats{}, values[key][0]) * (exempt(segment, key) ? inverse_sum : kept_scale);
      };
      Floats expected[2] = {};
      const int end = segment.end(vector);
      for (int key = end % 2; key < end; key += 2) {
        expected[0] += probability(key) * slopes[key][0];
        expected[1] += probability(key + 1) * slopes[key + 1][0];
      }
      if (end % 2) expected[0] += probability(0) * slopes[0][0];
      const Floats baseline = (expected[0] + expected[1]) * inverse_sum;
      for (int block = 0; block <= vector; ++block) {
        const int first_key = segment.begin(block), keys = segment.count(block);
        transpose_block(probs_by_key.from(row, block), rows, keys, [&](int i) {
          const int key = first_key + i;
          const Floats prob = probability(key);
          slopes[key][0] = prob * slopes[key][0] - abs(values[key][0]) * baseline;
          return prob;
        });
        transpose_block(dlogits_by_key.from(row, block), rows, keys,
                        [&](int i) { return slopes[first_key + i][0]; });
      }
    }

    const Matrix mixed = upstream;  // which is done with, and in cache
    mix_rows(tile, panel, mixed, k, dlogits);
    for (int c = 0; c < panel.vectors; ++c)
      copy_out(dq.from(panel.head * size), size, segment, panel.first + c, mixed.from(0, c), splat(1), check);
    const auto add_over_queries = [&](Matrix sums, Matrix x, Matrix by_key) {
      for (int c = 0; c < panel.vectors; ++c) {
        const int query = segment.begin(panel.first + c), block = c ? panel.first + c : 0;
        const Extent extent{size, panel.keys() - query, c ? 1 : panel.first + 1};
        const Matrix target = sums.from(0, block);
        const Matrix shares = by_key.from(query - first_query, block);
        tile.multiply(target, scalars(x, panel).from(0, query), shares, extent, {nullptr, target});
      }
    };
    add_over_queries(dk, q, dlogits_by_key);
    add_over_queries(dv, dout, probs_by_key);
  }

  // Writes `rows` rows of the transpose of source(0), ..., source(columns - 1).
  template <class Source>
  static ALWAYS_INLINE void transpose_block(Matrix target, int rows, int columns, Source source) {
    Floats block[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) block[i] = i < columns ? source(i) : Floats{};
    transpose(block);
    UNROLL for (int i = 0; i < LANES; ++i) {
      if (i < rows) target[i][0] = block[i];
    }
  }
};

}  // namespace sasrec
