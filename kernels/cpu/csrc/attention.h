// Causal attention within a tile's sequences.
//
// A panel of queries meets all of its keys at once, which takes memory linear in length, and only the blocks
// on or below the diagonal. Each head's tokens are first copied into operands, so bf16 rounds them once.
//
// Short sequences share a vector, and give each other's keys a weight of zero. Zero times a NaN is a NaN, so
// a pass whose result is not finite runs again with every sequence on its own.
#pragma once

#include "softmax.h"

namespace sasrec {

class Attention {
  // The most vectors of weights that a tile keeps for backward. Past it they are recomputed.
  static constexpr Index MOST_KEPT = (1 << 20) / LANES;

  int heads, size;
  Softmax softmax;
  Matrix q, k, v;
  bool folded = false;
  Segment* segments = nullptr;
  int segment_count = 0;
  Floats* kept = nullptr;

 public:
  Attention(int head_count, int head_size, int span, const Dropout& dropout, const uint32_t* tile_row_ids,
            const float* tile_bias)
      : heads(head_count), size(head_size), softmax{span, dropout, tile_row_ids, tile_bias} {}

  // Given `keyed`, which is then both keys and values (see fold.h), `qkv` is q alone, and the result has one
  // more row: the sum of each query's probabilities after dropout.
  Matrix forward(const Tile& tile, Matrix qkv, Matrix keyed = {}) {
    folded = bool(keyed);
    q = qkv, k = folded ? keyed : qkv.from(heads * size), v = folded ? keyed : qkv.from(2 * heads * size);
    cut_into_segments(tile, LANES);
    if (tile.purpose == Purpose::replay) return {};
    if (tile.purpose == Purpose::training)
      tile.with_math([&](auto math) { reserve_weights(tile, math.STEP); });
    return tile.with_math([&](auto math) { return attend<decltype(math)>(tile); });
  }

  // The gradients of q, k and v, stacked, in new scratch. If folded, k's and v's are summed.
  Matrix backward(const Tile& tile, Matrix dout) const {
    return tile.with_math([&](auto math) { return gradients<decltype(math)>(tile, dout); });
  }

 private:
  template <class Math>
  NEVER_INLINE Matrix attend(const Tile& tile) const {
    Arena& arena = tile.arena;
    const Matrix out = result(tile, heads * size + folded);
    Floats* next = kept;
    FiniteCheck check;
    for_heads(arena, [&](const Segment& segment, int head) {
      const Scalars keys = to_compare<Math>(arena, k.from(head * size), segment);
      const Scalars values = to_mix<Math>(arena, v.from(head * size), segment);
      Panel::for_all(segment, head, softmax.span, Math::STEP, [&](const Panel& panel) {
        const Arena::Scope scope(arena);
        const Matrix shares = logits<Math>(arena, panel, keys);
        const Matrix mixed = Matrix::take(arena, size + 1, panel.vectors);
        Floats* const passing = kept ? nullptr : arena.take<Floats>(panel.keys() + 1);
        Floats scales[Panel::MOST_VECTORS];
        for (int c = 0; c < panel.vectors; ++c) {
          Floats* const weights = kept ? std::exchange(next, next + Softmax::size(panel, c)) : passing;
          mixed[size][c] = softmax.forward<Math>(panel, c, shares.from(0, c), weights);
          scales[c] = softmax.scale(panel, c, weights);
        }
        mix<Math>(panel, mixed, values, shares);
        for (int c = 0; c < panel.vectors; ++c) {
          copy_out(segment.column(out.from(head * size), panel.first + c), size + folded, mixed.from(0, c),
                   scales[c], check);
        }
      });
    });
    return may_have_spread(tile, check) ? apart(tile).attend<Math>(tile) : out;
  }

  // One head's operands and sums in the backward pass.
  struct Head {
    Scalars keys, values;
    Matrix dout, dq, dk, dv;
  };

  template <class Math>
  NEVER_INLINE Matrix gradients(const Tile& tile, Matrix dout) const {
    Arena& arena = tile.arena;
    const int parts = folded ? 1 : 2, dim = heads * size;
    const Matrix dqkv = result(tile, (1 + parts) * dim);
    Floats* next = kept;
    FiniteCheck check;
    for_heads(arena, [&](const Segment& segment, int head) {
      const int row = head * size, vectors = segment.vectors;
      const Scalars values = to_compare<Math>(arena, v.from(row), segment);
      const Scalars keys = folded || kept ? values : to_compare<Math>(arena, k.from(row), segment);
      const Matrix dk = Matrix::zeros(arena, parts * size, vectors | 1);
      const Head own{to_mix<Math>(arena, k.from(row), segment),
                     values,
                     dout.from(row),
                     dqkv.from(row),
                     dk,
                     folded ? dk : dk.from(size)};
      Panel::for_all(segment, head, softmax.span, Math::STEP, [&](const Panel& panel) {
        const Arena::Scope scope(arena);
        Floats* weights[Panel::MOST_VECTORS];
        for (int c = 0; c < panel.vectors; ++c) {
          const Index length = Softmax::size(panel, c);
          weights[c] = kept ? std::exchange(next, next + length) : arena.take<Floats>(length);
        }
        if (!kept) {
          const Arena::Scope logits_scope(arena);
          const Matrix again = logits<Math>(arena, panel, keys);
          for (int c = 0; c < panel.vectors; ++c)
            softmax.forward<Math>(panel, c, again.from(0, c), weights[c]);
        }
        backward_panel<Math>(arena, panel, own, weights, check);
      });
      for (int part = 0; part < parts; ++part) {
        for (int c = 0; c < vectors; ++c)
          copy_out(segment.column(dqkv.from((1 + part) * dim + row), c), size, dk.from(part * size, c),
                   splat(1), check);
      }
    });
    return may_have_spread(tile, check) ? apart(tile).gradients<Math>(tile, dout) : dqkv;
  }

  template <class Math>
  void backward_panel(Arena& arena, const Panel& panel, const Head& head, Floats* const* weights,
                      FiniteCheck& check) const {
    constexpr int STEP = Math::STEP;
    const Segment& segment = panel.segment;
    const int first = panel.first, vectors = panel.vectors;
    // What turns weights into probabilities goes in here, where it is met least often.
    Floats scales[Panel::MOST_VECTORS], shifts[Panel::MOST_VECTORS];
    for (int c = 0; c < vectors; ++c) {
      scales[c] = softmax.scale(panel, c, weights[c]);
      if (folded) shifts[c] = segment.column(head.dout, first + c).get(size) * scales[c];
    }
    const auto scale = [&](int c) { return scales[c]; };
    const Matrix upstream = by_feature<Math>(arena, head.dout, segment, first, vectors, scale);
    const Matrix dlogits = compare<Math>(arena, panel, head.values, upstream, folded ? shifts : nullptr);

    // The keys' and values' gradients sum over queries, so they need keys in lanes.
    const int oldest = panel.oldest / LANES, queries = vectors * LANES / STEP;
    const Matrix kept_by_query = Matrix::take(arena, queries, (first + vectors - oldest) | 1);
    const Matrix dlogits_by_query = Matrix::take(arena, queries, kept_by_query.stride);
    for (int c = 0, row = 0; c < vectors; ++c, row += LANES / STEP) {
      softmax.backward<Math>(panel, c, weights[c], dlogits.from(0, c), kept_by_query.from(row),
                             dlogits_by_query.from(row));
    }

    const Matrix mixed = Matrix::take(arena, size, vectors);
    mix<Math>(panel, mixed, head.keys, dlogits);
    for (int c = 0; c < vectors; ++c)
      copy_out(segment.column(head.dq, first + c), size, mixed.from(0, c), splat(logit_scale()), check);
    const auto add_over_queries = [&](Matrix sums, Matrix x, Matrix by_query) {
      for (int c = 0; c < vectors; ++c) {
        const int query = (c ? c * LANES : first ? 0 : segment.spare) / STEP, key = c ? first + c : oldest;
        const Matrix target = sums.from(0, key);
        multiply_with<Math>(target, x.scalars().from(0, query), by_query.from(query, key - oldest),
                            {size, queries - query, first + c + 1 - key}, {nullptr, target});
      }
    };
    add_over_queries(head.dv,
                     STEP == 1 ? upstream : by_token<Math>(arena, head.dout, segment, first, vectors, scale),
                     kept_by_query);
    const auto logit_factor = [by = splat(logit_scale())](int) { return by; };
    add_over_queries(head.dk,
                     by_token<Math>(arena, q.from(panel.head * size), segment, first, vectors, logit_factor),
                     dlogits_by_query);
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

  void cut_into_segments(const Tile& tile, int room) {
    segments = tile.arena.take<Segment>(tile.sequences);
    segment_count = Segment::cut(tile, room, segments);
  }

  template <class Body>
  void for_heads(Arena& arena, Body body) const {
    for (int s = 0; s < segment_count; ++s) {
      for (int head = 0; head < heads; ++head) {
        const Arena::Scope scope(arena);
        body(segments[s], head);
      }
    }
  }

  void reserve_weights(const Tile& tile, int step) {
    Index length = 0;
    for (int s = 0; s < segment_count; ++s) {
      Panel::for_all(segments[s], 0, softmax.span, step, [&](const Panel& panel) {
        for (int c = 0; c < panel.vectors; ++c) length += heads * Softmax::size(panel, c);
      });
    }
    if (length <= MOST_KEPT) kept = tile.arena.take<Floats>(length);
  }

  static Matrix result(const Tile& tile, int rows) {
    const Matrix x = tile.matrix(rows);
    for (int row = 0; tile.tokens % LANES && row < rows; ++row) x[row][tile.vectors - 1] = Floats{};
    return x;
  }

  // These two give a head's keys or values as the operand of `compare` and of `mix`. fp32 reads them in
  // place.
  template <class Math>
  Scalars to_compare(Arena& arena, Matrix x, const Segment& segment) const {
    if constexpr (Math::STEP == 1) return x.scalars().from(0, segment.token(0)).transposed();
    return by_feature<Math>(arena, x, segment, 0, segment.vectors, [](int) { return 1.f; })
        .scalars()
        .transposed();
  }

  template <class Math>
  Scalars to_mix(Arena& arena, Matrix x, const Segment& segment) const {
    if constexpr (Math::STEP == 1) return x.scalars().from(0, segment.token(0));
    return by_token<Math>(arena, x, segment, 0, segment.vectors, [](int) { return 1.f; }).scalars();
  }

  // These two copy a head's features of some of a segment's vectors, each times scale(its number among
  // those), as [feature][place]. This one gives an operand of a sum over features, and the next of a sum over
  // tokens.
  template <class Math, class Scale>
  Matrix by_feature(Arena& arena, Matrix x, const Segment& segment, int first, int vectors,
                    Scale scale) const {
    const int rows = size, whole = rows / Math::STEP;
    const Matrix copy = Matrix::take(arena, divide_up(rows, Math::STEP), vectors | 1);
    for (int c = 0; c < vectors; ++c) {
      const Segment::Column column = segment.column(x, first + c);
      const auto by = scale(c);
      for (int f = 0; f < whole; ++f)
        copy[f][c] = Math::join_rows([&](int part) { return column.get(f * Math::STEP + part) * by; });
      if (rows % Math::STEP)
        copy[whole][c] =
            Math::join_rows([&](int part) { return part ? Floats{} : column.get(rows - 1) * by; });
    }
    return copy;
  }

  template <class Math, class Scale>
  Matrix by_token(Arena& arena, Matrix x, const Segment& segment, int first, int vectors, Scale scale) const {
    const int rows = size;
    const Matrix copy = Matrix::take(arena, rows, divide_up(vectors, Math::STEP) | 1);
    for (int c = 0; c < vectors; c += Math::STEP) {
      const int second = std::min(c + 1, vectors - 1);  // past the end, no product reads it
      const Segment::Column columns[] = {segment.column(x, first + c), segment.column(x, first + second)};
      const decltype(scale(0)) by[] = {scale(c), scale(second)};
      for (int f = 0; f < rows; ++f)
        copy[f][c / Math::STEP] =
            Math::join_vectors([&](int part) { return columns[part].get(f) * by[part]; });
    }
    return copy;
  }

  static void copy_out(Segment::Column target, int rows, Matrix column, Floats scale, FiniteCheck& check) {
    FiniteCheck own = check;  // which no store can reach, so it stays in a register
    for (int f = 0; f < rows; ++f) target.set(f, own.see(column[f][0] * scale));
    check = own;
  }

  // [key][query], in base 2.
  template <class Math>
  Matrix logits(Arena& arena, const Panel& panel, Scalars keys) const {
    const auto scale = [by = splat(logit_scale() * LOG2_E)](int) { return by; };
    const Matrix queries =
        by_feature<Math>(arena, q.from(panel.head * size), panel.segment, panel.first, panel.vectors, scale);
    return compare<Math>(arena, panel, keys, queries, nullptr);
  }

  // [key][query]: x[key] . lanes[query], plus shift[query] if there is one. It is read by columns, which an
  // odd stride spreads over the whole cache.
  template <class Math>
  Matrix compare(Arena& arena, const Panel& panel, Scalars x, Matrix lanes, Floats* shift) const {
    const Matrix products = Matrix::take(arena, panel.keys(), panel.vectors | 1);
    const int depth = int(divide_up(size, Math::STEP));
    panel.for_stairs([&](int key, int keys, int c) {
      const Scalars rows = x.from(panel.oldest + key, 0);
      const Start start{nullptr, Matrix{shift ? shift + c : nullptr, 0}};
      multiply_with<Math>(products.from(key, c), rows, lanes.from(0, c), {keys, depth, panel.vectors - c},
                          start);
    });
    return products;
  }

  // mixed[feature][query] = the sum over keys of x[key] shares[key][query]
  template <class Math>
  void mix(const Panel& panel, Matrix mixed, Scalars x, Matrix shares) const {
    constexpr int STEP = Math::STEP;
    panel.for_stairs([&](int key, int keys, int c) {
      const Start start{nullptr, c ? mixed.from(0, c) : Matrix{}};
      multiply_with<Math>(mixed.from(0, c), x.from(0, (panel.oldest + key) / STEP),
                          shares.from(key / STEP, c), {size, keys / STEP, panel.vectors - c}, start);
    });
  }
};

}  // namespace sasrec
