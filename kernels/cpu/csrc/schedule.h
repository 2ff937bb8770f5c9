// Cuts a batch into tiles, and the tiles into chunks for threads to claim. The cut depends on the batch and
// the thread count alone, and each chunk has its own gradient slot, so results do not depend on timing.
#pragma once

#include <numeric>

#include "checks.h"
#include "parallel.h"
#include "tile.h"

namespace sasrec {

class Schedule {
  // About what keeps a tile's activations in the second-level cache, and the least that is worth a thread.
  static constexpr int TILE_TOKENS = 208, FEWEST_TOKENS = 32;

  const int32_t* offsets;
  std::vector<int> order, tile_starts{0}, chunk_starts{0};
  std::vector<Index> tokens_before{0};
  std::vector<double> cost_before{0};

 public:
  // `pair_cost` is the cost of one query meeting one key, over that of a token.
  Schedule(const Sequences& sequences, int threads, double pair_cost, bool large_slots = false)
      : offsets(sequences.offsets) {
    threads = std::max(threads, 1);
    fill_tiles(sequences, threads, pair_cost);
    const int each = tiles() / threads;
    if (large_slots || each < 6)
      cut_chunks(threads, {1});
    else if (each < 16)
      cut_chunks(threads, {.8, .2});
    else
      cut_chunks(threads, {.7, .2, .07, .03});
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
    Tile tile(arena, purpose, offsets, &order[tile_starts[index]],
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
  // Best fit, longest first: tiles come out full, so few lanes idle, and the cheap ones come last.
  void fill_tiles(const Sequences& sequences, int threads, double pair_cost) {
    const Index wanted = divide_up(std::max(sequences.tokens, 1), Index(threads) * TILE_TOKENS) * threads;
    const int capacity = std::max(FEWEST_TOKENS, vectors_for(divide_up(sequences.tokens, wanted)) * LANES);
    // For each length up to the capacity, a list of the sequences still waiting. Longer ones lead a tile
    // each.
    std::vector<int> waiting(capacity + 1, -1), next(sequences.count), longer;
    for (int s = sequences.count - 1; s >= 0; --s) {
      const int length = sequences.length(s);
      if (length > capacity)
        longer.push_back(s);
      else if (length)
        next[s] = std::exchange(waiting[length], s);
    }
    std::sort(longer.begin(), longer.end(), [&](int a, int b) {
      return std::pair(sequences.length(a), a) < std::pair(sequences.length(b), b);
    });
    order.reserve(sequences.count);
    for (int longest = capacity; tokens_before.back() < sequences.tokens;) {
      Index tokens = 0, room = capacity;
      double pairs = 0;
      const auto add = [&](int s) {
        const Index length = sequences.length(s);
        order.push_back(s), tokens += length, room -= length, pairs += length * (length + 1) / 2.;
      };
      if (!longer.empty()) {
        room = Index(vectors_for(sequences.length(longer.back()))) * LANES;
        add(longer.back());
        longer.pop_back();
      }
      while (longest && waiting[longest] < 0) --longest;
      for (Index length = std::min<Index>(longest, room); length; length = std::min(length, room)) {
        if (waiting[length] < 0)
          --length;
        else
          add(std::exchange(waiting[length], next[waiting[length]]));
      }
      tile_starts.push_back(int(order.size()));
      tokens_before.push_back(tokens_before.back() + tokens);
      cost_before.push_back(cost_before.back() + tokens + pairs * pair_cost);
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
