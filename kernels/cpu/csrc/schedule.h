// Cuts a batch into tiles, and the tiles into chunks for threads to claim. The cut depends on the batch and
// the thread count alone, and each chunk has its own gradient slot, so results do not depend on timing.
#pragma once

#include <numeric>

#include "checks.h"
#include "parallel.h"
#include "tile.h"

namespace sasrec {

// About what keeps a tile's activations in the second-level cache, and the least that is worth a thread.
constexpr int TILE_TOKENS = 208, FEWEST_TOKENS = 32;

class Schedule {
  // The most tokens that share a tile, where that spares a tile of leftovers.
  static constexpr int MOST_TOKENS = TILE_TOKENS + 48;

  Sequences sequences;
  double pair_cost;
  int span;
  std::vector<int> order, tile_starts{0}, chunk_starts{0};
  std::vector<Index> tokens_before{0};
  std::vector<double> cost_before{0};

 public:
  // `pairs` is the cost of one query meeting one key, over that of a token. A query meets up to `most_keys`.
  Schedule(const Sequences& batch, int threads, double pairs, bool large_slots = false,
           int most_keys = INT32_MAX)
      : sequences(batch), pair_cost(pairs), span(most_keys) {
    threads = int(std::clamp<Index>(divide_up(sequences.tokens, FEWEST_TOKENS), 1, std::max(threads, 1)));
    order.reserve(sequences.count);
    if (sequences.tokens / threads < 16 * TILE_TOKENS) {
      share_sequences(threads);
    } else {
      fill_tiles(0, sequences.count);
      large_slots ? cut_chunks(threads, {1}) : cut_chunks(threads, {.7, .2, .07, .03});
    }
  }

  int tiles() const { return int(tile_starts.size()) - 1; }
  int chunks() const { return int(chunk_starts.size()) - 1; }
  Index tokens_in(int chunk) const {
    return tokens_before[chunk_starts[chunk + 1]] - tokens_before[chunk_starts[chunk]];
  }
  Index sequences_in(int chunk) const {
    return tile_starts[chunk_starts[chunk + 1]] - tile_starts[chunk_starts[chunk]];
  }

  template <class Body>
  void visit_tile(int index, Purpose purpose, Body body) const {
    Arena& arena = Arena::of_thread();
    const Arena::Scope scope(arena);
    Tile tile(arena, purpose, sequences.offsets, &order[tile_starts[index]],
              tile_starts[index + 1] - tile_starts[index]);
    body(tile);
  }

  template <class Body>
  void visit_chunk(int chunk, Purpose purpose, Body body) const {
    for (int index = chunk_starts[chunk]; index < chunk_starts[chunk + 1]; ++index)
      visit_tile(index, purpose, body);
  }

  // For work that has no gradient to keep in order.
  template <class Body>
  void visit_all(int threads, Purpose purpose, Body body) const {
    parallel_for(tiles(), threads, [&](Index index) { visit_tile(int(index), purpose, body); });
  }

 private:
  double cost(int s) const {
    const double length = sequences.length(s), seen = std::min<double>(length, span);
    return length + seen * (length - (seen - 1) / 2) * pair_cost;
  }

  // One chunk for each thread. With few tiles, whole ones would be too coarse to share evenly.
  void share_sequences(int threads) {
    double left = 0;
    for (int s = 0; s < sequences.count; ++s) left += cost(s);
    for (int first = 0, last = 0; first < sequences.count; first = last, --threads) {
      const double wanted = threads > 1 ? left / threads : INF;
      double own = cost(last++);
      while (last < sequences.count && own + cost(last) / 2 < wanted) own += cost(last++);
      left -= own;
      fill_tiles(first, last);
      if (tiles() > chunk_starts.back()) chunk_starts.push_back(tiles());
    }
  }

  // Best fit, longest first: tiles come out full, so few lanes idle, and the cheap ones come last.
  void fill_tiles(int first, int last) {
    // For each length up to a tile's, a list of the sequences still waiting. Longer ones lead a tile each.
    std::vector<int> waiting(TILE_TOKENS + 1, -1), next(last - first), longer;
    for (int s = last - 1; s >= first; --s) {
      const int length = sequences.length(s);
      if (length > TILE_TOKENS)
        longer.push_back(s);
      else if (length)
        next[s - first] = std::exchange(waiting[length], s);
    }
    std::sort(longer.begin(), longer.end(), [&](int a, int b) {
      return std::pair(sequences.length(a), a) < std::pair(sequences.length(b), b);
    });
    int longest = TILE_TOKENS;
    for (Index left = sequences.offsets[last] - sequences.offsets[first]; left;) {
      while (longest && waiting[longest] < 0) --longest;
      const Index even = left <= MOST_TOKENS ? left : divide_up(left, divide_up(left, TILE_TOKENS));
      const Index wanted = longer.empty() ? std::max<Index>(even, longest) : sequences.length(longer.back());
      Index tokens = 0, room = Index(vectors_for(wanted)) * LANES;
      double own = 0;
      const auto add = [&](int s) {
        order.push_back(s), tokens += sequences.length(s), room -= sequences.length(s), own += cost(s);
      };
      if (!longer.empty()) add(longer.back()), longer.pop_back();
      for (Index length = std::min<Index>(longest, room); length; length = std::min(length, room)) {
        if (waiting[length] < 0)
          --length;
        else
          add(std::exchange(waiting[length], next[waiting[length] - first]));
      }
      left -= tokens;
      tile_starts.push_back(int(order.size()));
      tokens_before.push_back(tokens_before.back() + tokens);
      cost_before.push_back(cost_before.back() + own);
    }
  }

  // Rounds of one chunk for each thread. Later rounds are smaller, and even out a thread that fell behind.
  void cut_chunks(int threads, std::initializer_list<double> shares) {
    double reached = 0;
    int tile = 0;
    for (const double share : shares) {
      for (int thread = 0; thread < threads; ++thread) {
        reached += cost_before.back() * share / threads;
        while (tile < tiles() && cost_before[tile] + cost_before[tile + 1] < 2 * reached) ++tile;
        if (tile > chunk_starts.back()) chunk_starts.push_back(tile);
      }
    }
    if (chunk_starts.back() < tiles()) chunk_starts.push_back(tiles());
  }
};

// Offsets that cut tokens into equal pieces, for ops that treat each token on its own.
class Pieces {
  std::vector<int32_t> offsets;

 public:
  explicit Pieces(Index tokens) {
    require(tokens < INT32_MAX - 2 * LANES, "too many tokens");
    for (Index first = 0; first < tokens; first += LANES) offsets.push_back(int32_t(first));
    offsets.push_back(int32_t(tokens));
  }
  Sequences sequences() const { return {{offsets.data(), Index(offsets.size())}, offsets.back()}; }
};

}  // namespace sasrec
