// Top-k and rank over the whole catalogue, a block of scores at a time. ops/definition/ranking.py defines
// them.
#pragma once

#include <numeric>

#include "sketch.h"

namespace sasrec {

constexpr int32_t MISS = INT32_MAX;

// The k best items that have been offered, in ascending order of item. Its heap lives in the caller's memory.
class Best {
 public:
  struct Entry {
    float score;
    int32_t item;
    bool operator<(const Entry& other) const {
      return score > other.score || (score == other.score && item < other.item);
    }
  };

  Best(Entry* storage, int capacity) : heap(storage), k(capacity) {}

  // Gives the score that the next offer has to beat.
  float offer(float score, int32_t item) {
    if (size == k) std::pop_heap(heap, heap + size--);
    heap[size++] = {score, item};
    std::push_heap(heap, heap + size);
    return size == k ? heap[0].score : -INF;
  }

  void write(float* scores, int32_t* items, Index width) {
    std::sort_heap(heap, heap + size);
    for (Index i = 0; i < width; ++i)
      scores[i] = i < size ? heap[i].score : -INF, items[i] = i < size ? heap[i].item : 0;
  }

 private:
  Entry* heap;
  int k, size = 0;
};

// The best items for each of a tile's users.
class Leaders {
  const Tile& tile;
  const bool* allowed;
  Best* const best = tile.arena.take<Best>(tile.tokens);
  Floats* const bars = tile.arena.take<Floats>(tile.vectors);

 public:
  Leaders(const Tile& users, int k, const bool* allowed_items) : tile(users), allowed(allowed_items) {
    for (int t = 0; t < tile.vectors * LANES; ++t) bars[t / LANES][t % LANES] = t < tile.tokens ? -INF : INF;
    for (int t = 0; t < tile.tokens; ++t) new (best + t) Best(tile.arena.take<Best::Entry>(k), k);
  }

  // The scores of the items from `first` on, for vector v of the users.
  void offer(int v, Matrix column, int32_t first, int rows) const {
    for (int row = 0; row < rows; ++row) {
      const Floats bar = bars[v];
      unsigned lanes = 0;
      while (row < rows && !(lanes = lanes_above(column[row][0], bar))) ++row;
      if (!lanes || (allowed && !allowed[first + row])) continue;
      for (; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        bars[v][lane] = best[v * LANES + lane].offer(column.floats(row)[lane], first + row);
      }
    }
  }

  void write(Index k, Out scores, Array<int32_t> items) const {
    for (int t = 0; t < tile.tokens; ++t)
      best[t].write(&scores[tile.sources[t] * k], &items[tile.sources[t] * k], k);
  }
};

// What is added to the dot products: a bias for each item, and then each user's bonuses for a few items.
struct Extras {
  In bias;
  Ragged items;
  In bonuses;  // beside items.values

  template <class Visit>
  void for_bonuses(Index user, Visit visit) const {
    if (!items) return;
    // In locals, as the compiler cannot tell that `visit` leaves the members alone.
    const float* bonus = bonuses.data + items.starts[user];
    for (const int32_t *item = items.begin(user), *end = items.end(user); item < end; ++item)
      visit(*item, *bonus++);
  }
};

class Ranker {
  static constexpr int BLOCK_ROWS = 96, STRIP_VECTORS = 64 / LANES;
  // A tile of users reads the table once, so a large one keeps a large table from being bound by memory.
  static constexpr Index MOST_USERS = 256;
  // Below this, too many lanes would idle: such users put items in lanes instead, one user at a time.
  static constexpr Index FEWEST_USERS = 4;

  const float* users;
  Table table;
  Index count;
  Ragged exclude;
  Extras extras;

 public:
  Ranker(In user_vectors, Table items, Ids excluded, Bounds starts, Bounds ends, Extras added)
      : users(user_vectors.data),
        table(items),
        count(user_vectors.size / items.dim),
        exclude(excluded, starts, ends, count),
        extras(added) {
    require(table.rows > 0 && count * table.dim == user_vectors.size && count < INT32_MAX, "the users' size");
    for (Index user = 0; exclude && user < count; ++user) {
      check_ids(exclude.begin(user), exclude.length(user), table.rows, "an excluded item is out of range");
    }
    extras.bias.optional(table.rows, "the bias");
    for (Index user = 0; extras.items && user < count; ++user) {
      require(extras.items.ends[user] <= extras.bonuses.size, "too few bonuses");
      check_ids(extras.items.begin(user), extras.items.length(user), table.rows,
                "a bonus's item is out of range");
    }
  }

  // A sketch of the table, if there is one, changes no result.
  void top_k(Index k, Array<const bool> allowed_items, Ids sketch, Out scores, Array<int32_t> items,
             int threads) const {
    const int kept = checked_size(k, scores, items);
    const bool* const allowed = allowed_items.optional(table.rows, "allowed items");
    const int32_t* const drawn = sketch.optional(Sketch::size(table), "the sketch's size");
    if (!kept) return;
    if (count < FEWEST_USERS) {
      return parallel_for(count, threads, [&](Index user) {
        top_k_alone(user, kept, allowed, drawn).write(&scores[user * k], &items[user * k], k);
      });
    }
    for_tiles(threads, [&](const Tile& tile, Matrix states) {
      const Leaders leaders(tile, kept, allowed);
      for_columns(tile, states, [&](auto... column) { leaders.offer(column...); });
      leaders.write(k, scores, items);
    });
  }

  // The top k, which may be none, come from the same scores.
  void rank(Ids targets, Array<int32_t> ranks, Index k, Out scores, Array<int32_t> items, int threads) const {
    const int kept = checked_size(k, scores, items);
    check_ids(targets.exactly(count, "targets"), count, table.rows, "a target is out of range");
    ranks.exactly(count, "ranks");
    for_tiles(threads, [&](const Tile& tile, Matrix states) {
      const int32_t* const wanted = tile.gather(targets.data);
      // The targets' scores come from the same product as all others, so that equal rows tie exactly.
      Floats* const own = tile.arena.take<Floats>(tile.vectors);
      const Matrix rows = Matrix::take(tile.arena, LANES, vectors_for(table.dim));
      const Matrix square = Matrix::take(tile.arena, LANES, 1);
      for (int v = 0; v < tile.vectors; ++v) {
        for (int lane = 0; lane < LANES; ++lane)
          std::copy_n(table[wanted[v * LANES + lane]], table.dim, rows.floats(lane));
        tile.multiply(square, rows.scalars(), states.from(0, v), {LANES, table.dim, 1});
        for (int lane = 0; lane < LANES; ++lane) own[v][lane] = square[lane][0][lane];
      }
      for (int t = 0; t < tile.tokens; ++t) {
        float score = own[t / LANES][t % LANES] + (extras.bias.size ? extras.bias[wanted[t]] : 0);
        extras.for_bonuses(tile.sources[t], [&](int32_t item, float bonus) {
          if (item == wanted[t]) score += bonus;
        });
        own[t / LANES][t % LANES] = score;
      }
      Ints* const ahead = tile.arena.zeros<Ints>(tile.vectors);
      const Leaders leaders(tile, kept, nullptr);
      for_columns(tile, states, [&](int v, Matrix column, int32_t first, int size) {
        Ints found = ahead[v];
        for (int row = 0; row < size; ++row) found = column[row][0] >= own[v] ? found + 1 : found;
        ahead[v] = found;
        if (kept) leaders.offer(v, column, first, size);
      });
      if (kept) leaders.write(k, scores, items);
      for (int t = 0; t < tile.tokens; ++t) {
        const int user = tile.sources[t];
        const bool excluded =
            exclude && std::find(exclude.begin(user), exclude.end(user), wanted[t]) != exclude.end(user);
        ranks[user] = wanted[t] && !excluded && own[t / LANES][t % LANES] > -INF
                          ? ahead[t / LANES][t % LANES] - 1
                          : MISS;
      }
    });
  }

 private:
  // How many items each user's list can have.
  int checked_size(Index k, Out scores, Array<int32_t> items) const {
    require(k >= 0 && k < INT32_MAX && scores.size == count * k && items.size == scores.size,
            "top-k's results");
    return int(std::min(k, table.rows));
  }

  template <class Body>
  void for_tiles(int threads, Body body) const {
    const Index size =
        std::clamp<Index>(divide_up(count, 64 * 4 * std::max(threads, 1)) * 64, 64, MOST_USERS);
    parallel_for(divide_up(count, size), threads, [&](Index index) {
      Arena& arena = Arena::of_thread();
      const int own = int(std::min(size, count - index * size));
      int* const ids = arena.take<int>(own);
      std::iota(ids, ids + own, int(index * size));
      const Tile tile(arena, Purpose::inference, ids, own);
      body(tile, tile.read(users, table.dim));
    });
  }

  // Calls body(vector, its column of scores, first item, items) on ascending blocks. Exclusions score -inf.
  template <class Body>
  void for_columns(const Tile& tile, Matrix states, Body body) const {
    struct Cell {
      int32_t item, token;
      float bonus;  // -inf for an exclusion
    };
    const Index blocks = divide_up(table.rows - 1, BLOCK_ROWS);
    const auto for_cells = [&](auto visit) {
      for (int t = 0; t < tile.tokens; ++t) {
        const Index user = tile.sources[t];
        const auto cell = [&](int32_t item, float bonus) {
          if (item) visit(uint32_t(item - 1) / BLOCK_ROWS, Cell{item, t, bonus});
        };
        extras.for_bonuses(user, cell);
        if (exclude)
          std::for_each(exclude.begin(user), exclude.end(user), [&](int32_t item) { cell(item, -INF); });
      }
    };
    Index* const starts = tile.arena.zeros<Index>(blocks + 2);
    for_cells([&](Index block, Cell) { ++starts[block + 2]; });
    std::partial_sum(starts, starts + blocks + 2, starts);
    Cell* const cells = tile.arena.take<Cell>(starts[blocks + 1]);
    for_cells([&](Index block, Cell cell) { cells[starts[block + 1]++] = cell; });

    const Matrix scores = Matrix::take(tile.arena, BLOCK_ROWS, STRIP_VECTORS | 1);
    for (Index block = 0; block < blocks; ++block) {
      const int32_t first = int32_t(1 + block * BLOCK_ROWS);
      const int rows = int(std::min<Index>(BLOCK_ROWS, table.rows - first));
      const Cell* cell = cells + starts[block];
      for (int v = 0; v < tile.vectors; v += STRIP_VECTORS) {
        const int vectors = std::min(STRIP_VECTORS, tile.vectors - v);
        tile.multiply(scores, {table[first], table.dim, 1}, states.from(0, v), {rows, table.dim, vectors});
        for (int row = 0; extras.bias.size && row < rows; ++row) {
          const float bias = extras.bias[first + row];
          for (int c = 0; c < vectors; ++c) scores[row][c] += bias;
        }
        for (; cell < cells + starts[block + 1] && cell->token < (v + vectors) * LANES; ++cell) {
          float& score = scores.floats(cell->item - first)[cell->token - v * LANES];
          score = cell->bonus == -INF ? -INF : score + cell->bonus;
        }
        for (int c = 0; c < vectors; ++c) body(v + c, scores.from(0, c), first, rows);
      }
    }
  }

  Best top_k_alone(Index user, int k, const bool* allowed, const int32_t* drawn) const {
    Arena& arena = Arena::of_thread();
    Best best(arena.take<Best::Entry>(k), k);
    uint8_t* const excluded = arena.zeros<uint8_t>(table.rows / 8 + 1);
    if (exclude)
      std::for_each(exclude.begin(user), exclude.end(user),
                    [&](int32_t item) { excluded[item / 8] |= 1 << item % 8; });
    const auto eligible = [&](unsigned lanes, Index skipped, int present) {
      lanes &= (1u << present) - 1;
      for (unsigned rest = lanes; rest; rest &= rest - 1) {
        const int lane = __builtin_ctz(rest);
        const Index item = skipped + 1 + lane;
        if (excluded[item / 8] >> item % 8 & 1 || (allowed && !allowed[item])) lanes ^= 1u << lane;
      }
      return lanes;
    };
    float* added = nullptr;
    if (extras.bias.size || extras.items) {
      added = extras.bias.size ? arena.take<float>(table.rows) : arena.zeros<float>(table.rows);
      std::copy_n(extras.bias.data, extras.bias.size, added);
      extras.for_bonuses(user, [&](int32_t item, float bonus) { added[item] += bonus; });
    }
    const Sketch sketch(drawn, users + user * table.dim, table.dim);
    float bar = -INF;
    for_vectors(table.rows - 1, [&](Index skipped, int present) {
      const Floats extra = added ? load_first(added + skipped + 1, present) : Floats{};
      if (sketch && !eligible(sketch.contenders(skipped / LANES, extra, bar), skipped, present)) return;
      Floats sums[LANES] = {};
      const float* const rows = table[skipped + 1];
      for_vectors(table.dim, [&](Index f, int n) __attribute__((always_inline)) {
        const Floats state = load_first(users + user * table.dim + f, n);
        UNROLL for (int lane = 0; lane < LANES; ++lane) {
          sums[lane] += load_first(rows + Index(std::min(lane, present - 1)) * table.dim + f, n) * state;
        }
      });
      const Floats scores = sum_each(sums) + extra;
      for (unsigned lanes = eligible(lanes_above(scores, splat(bar)), skipped, present); lanes;
           lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        if (scores[lane] > bar) bar = best.offer(scores[lane], int32_t(skipped + 1 + lane));
      }
    });
    return best;
  }
};

}  // namespace sasrec
