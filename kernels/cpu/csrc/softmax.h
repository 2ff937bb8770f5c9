// Attention's softmax with its dropout, forward and backward, on one column of a panel. Queries are in lanes
// and keys in rows, so it needs no sums across lanes.
#pragma once

#include "functions.h"
#include "random.h"
#include "segment.h"

namespace sasrec {

// A column's weights are exp(logit - its query's largest) for each key, negated where dropped, and then for
// each query 1 / their sum.
struct Softmax {
  // A tile's weights are written and read in one order, and seldom fit the cache.
  static constexpr int AHEAD = 128;

  int span;
  Dropout dropout;
  const uint32_t* row_ids;
  const float* key_bias;

  static Index size(const Panel& panel, int c) { return panel.keys(c) + 1; }

  // Fills `weights`, and turns `logits`, which are in base 2, into the operand of those that dropout keeps.
  // Gives each query's sum of those.
  template <class Math>
  Floats forward(const Panel& panel, int c, Matrix logits, Floats* weights) const {
    const Segment& segment = panel.segment;
    const int keys = panel.keys(c);
    mask(panel, c, logits);
    const Floats top = column_max(logits, keys);
    Floats sum = {}, kept_sum = {};
    // weigh(key, weight) stores what backward needs, and gives what is kept.
    const auto for_keys = [&](auto weigh) __attribute__((always_inline)) {
      for (int step = 0; step < keys / Math::STEP; ++step) {
        logits[step][0] = Math::join_rows([&](int part) __attribute__((always_inline)) {
          const int key = step * Math::STEP + part;
          const Floats weight = exp2_nonpositive(logits[key][0] - top);
          sum += weight;
          prefetch(weights + key + AHEAD);
          return weigh(key, weight);
        });
      }
    };
    if (dropout) {
      const Dropout drop = dropout;
      const Matrix ids{reinterpret_cast<Floats*>(const_cast<uint32_t*>(row_ids)), 0};
      const Words columns = uint32_t(panel.head) * HEAD_STRIDE + Words(panel.oldest - segment.starts);
      Words counter =
          drop.draws.row(Words(segment.column(ids, panel.first + c).get(0))) + columns * COLUMN_STEP;
      with_flag(key_bias, [&](auto biased) __attribute__((always_inline)) {
        for_keys([&](int key, Floats weight) __attribute__((always_inline)) {
          const bool whole = biased && exempt(panel, key);
          const Floats marked = whole ? weight : drop.select(counter, weight, -weight);
          const Floats kept = whole ? weight / drop.scale : max(Floats{}, marked);
          weights[key] = marked, kept_sum += kept, counter += COLUMN_STEP;
          return kept;
        });
      });
    } else {
      for_keys([&](int key, Floats weight) __attribute__((always_inline)) { return weights[key] = weight; });
    }
    weights[keys] = 1 / sum;
    return dropout ? kept_sum : sum;
  }

  // What turns a kept weight into a probability.
  Floats scale(const Panel& panel, int c, const Floats* weights) const {
    return weights[panel.keys(c)] * dropout.scale;
  }

  // Turns `slopes`, the kept weights' gradients at a fixed sum, into the operand of the logits' gradients.
  // Writes those and the kept weights as operands of [query][key] too, from the vector of the oldest key on.
  template <class Math>
  void backward(const Panel& panel, int c, const Floats* weights, Matrix slopes, Matrix kept_by_query,
                Matrix dlogits_by_query) const {
    with_flag(key_bias && dropout, [&](auto biased) __attribute__((always_inline)) {
      const auto kept = [&](int key) __attribute__((always_inline)) {
        return biased && exempt(panel, key) ? weights[key] / dropout.scale : max(Floats{}, weights[key]);
      };
      const int keys = panel.keys(c);
      Floats sums[4] = {};
      for (int key = 0; key < keys % 4; ++key) sums[0] += kept(key) * slopes[key][0];
      for (int key = keys % 4; key < keys; key += 4) {
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += kept(key + i) * slopes[key + i][0];
      }
      const Floats baseline = ((sums[0] + sums[1]) + (sums[2] + sums[3])) * weights[keys];
      for (int first = -(panel.oldest % LANES), v = 0; first < keys; first += LANES, ++v) {
        with_flag(first < 0, [&](auto partial) __attribute__((always_inline)) {
          constexpr int STEP = Math::STEP;
          Floats block[LANES];
          UNROLL for (int i = 0; i < LANES; i += STEP) {
            Floats dlogits[STEP];
            UNROLL for (int part = 0; part < STEP; ++part) block[i + part] = Floats{};
            if (partial && first + i < 0) continue;
            UNROLL for (int part = 0; part < STEP; ++part) {
              const int key = first + i + part;
              const Floats both[] = {kept(key), kept(key) * slopes[key][0] - abs(weights[key]) * baseline};
              block[i + part] = Math::join_vectors([&](int half) { return both[half]; });
              dlogits[part] = both[1];
              prefetch(weights + key + AHEAD);
            }
            slopes[first / STEP + i / STEP][0] = Math::join_rows([&](int part) { return dlogits[part]; });
          }
          transpose(block);
          write_rows<LANES / STEP>(kept_by_query.from(0, v), block);
          // In bf16 one vector has room for both, and one transposition does.
          if constexpr (STEP == 1) {
            UNROLL for (int i = 0; i < LANES; ++i) block[i] =
                partial && first + i < 0 ? Floats{} : slopes[first + i][0];
            transpose(block);
          }
          write_rows<LANES / STEP>(dlogits_by_query.from(0, v), block + LANES - LANES / STEP);
        });
      }
    });
  }

 private:
  ALWAYS_INLINE float bias(const Panel& panel, int key) const {
    const int place = panel.oldest + key;
    return place < panel.segment.spare ? 0 : key_bias[panel.segment.token(place)];
  }

  // A key that stands for many is exempt from dropout, and so from its scale.
  ALWAYS_INLINE bool exempt(const Panel& panel, int key) const { return bias(panel, key) > 0; }

  // Adds the keys' bias, and hides from each query the keys that it does not see. Spare lanes see what the
  // first query does: with no key they would not stay finite.
  void mask(const Panel& panel, int c, Matrix logits) const {
    const Segment& segment = panel.segment;
    const int end = panel.end(c), own = std::max(end - LANES, panel.oldest);
    for (int key = 0; key_bias && key < panel.keys(c); ++key) logits[key][0] += bias(panel, key) * LOG2_E;
    const Ints places = lane_numbers() + (end - LANES),
               newest = places > segment.starts ? places : segment.starts;
    const Ints oldest = newest - (span - 1) > segment.starts ? newest - (span - 1) : segment.starts;
    const Matrix by_key = logits;
    const auto hide = [=, skipped = panel.oldest](int from, int to) {
      for (int place = from; place < to; ++place) {
        Floats& logit = by_key[place - skipped][0];
        logit = Words(place - oldest) <= Words(newest - oldest) ? logit : splat(-INF);
      }
    };
    hide(panel.oldest, std::min(own, std::max(segment.spare, end - span)));
    hide(own, end);
  }
};

}  // namespace sasrec
