// Where gradients gather: one slot for each chunk of a batch, added up in a fixed order afterwards.
#pragma once

#include "schedule.h"

namespace sasrec {

// Sums for the rows of a table that a chunk touches. Its size follows the chunk, not the table.
class RowSums {
  struct Cell {
    int32_t row, entry;
  };
  Buffer storage;
  std::vector<Cell> cells;  // open addressing; empty where every row has a place of its own
  std::vector<int32_t> rows;
  int shift = 0;
  Matrix sums;

  size_t home(int32_t row) const { return uint32_t(row) * 0x9E3779B9u >> shift; }

 public:
  // No more than `touches` rows will be asked for.
  void reset(Index table_rows, int dim, Index touches) {
    const Index capacity = std::min(table_rows, touches), stride = vectors_for(dim);
    sums = {storage.reserve<Floats>(capacity * stride), stride};
    rows.clear();
    cells.clear();
    if (touches >= table_rows) {
      std::memset(static_cast<void*>(sums.data), 0, capacity * stride * sizeof(Floats));
    } else {
      for (shift = 31; (Index(1) << (32 - shift)) < 2 * capacity; --shift) {
      }
      cells.assign(size_t(1) << (32 - shift), Cell{-1, 0});
    }
  }

  bool whole() const { return cells.empty(); }
  const std::vector<int32_t>& touched() const { return rows; }
  Matrix entries() const { return sums; }

  // Where rows have no places of their own, new ones are handed out in order, and need neither.
  void prefetch(int32_t row) const {
    if (whole()) prefetch_row(sums.floats(row), sums.stride * LANES);
  }
  void fetch(int32_t row) const {
    if (whole()) fetch_entry(row);
  }
  void fetch_entry(int32_t entry) const { fetch_row(sums.floats(entry), sums.stride * LANES); }

  Floats* operator[](int32_t row) {
    if (whole()) return sums[row];
    size_t at = home(row);
    for (; cells[at].row != row; at = (at + 1) & (cells.size() - 1)) {
      if (cells[at].row >= 0) continue;
      cells[at] = {row, int32_t(rows.size())};
      rows.push_back(row);
      std::fill_n(sums[cells[at].entry], sums.stride, Floats{});
      break;
    }
    return sums[cells[at].entry];
  }
};

struct alignas(64) Slot {
  Buffer storage;
  float* dense = nullptr;
  RowSums table;
  double loss = 0;
  std::vector<int32_t> by_part, part_starts;  // the table's entries, grouped for the threads that add them up
};

// The caller's arrays for a result: a flat gradient, and ascending rows of the item tables with their values.
struct GradientArrays {
  Out dense;
  Array<int32_t> rows;
  Out values;
};

struct GradientTotals {
  double loss;
  Index rows;
};

class Gradients {
  static constexpr Index MERGE_PIECE = 1 << 12;

  std::vector<Slot> slots;
  std::vector<uint64_t> present;  // a bit for each row that any slot has
  std::vector<int32_t> rows_before;
  RowParts parts;
  int dim = 0, used = 0;

 public:
  // Kept between calls, like the arena.
  static Gradients& of_thread() {
    static thread_local Gradients gradients;
    return gradients;
  }

  // Calls body(chunk, slot) on every chunk. touches(chunk) bounds the table rows that it asks for.
  template <class Touches, class Body>
  GradientTotals collect(int chunks, int threads, const GradientArrays& out, Index rows, int width,
                         Touches touches, Body body, const SpareWork& spare = {}) {
    parts = RowParts(rows), dim = width, used = chunks;
    if (int(slots.size()) < used) slots.resize(used);
    present.assign(divide_up(rows, 64), 0);
    parallel_for(
        used, threads,
        [&](Index chunk) {
          Slot& slot = slots[chunk];
          slot.dense = slot.storage.reserve<float>(out.dense.size);
          std::fill_n(slot.dense, out.dense.size, 0.f);
          slot.table.reset(rows, width, touches(int(chunk)));
          slot.loss = 0;
          body(int(chunk), slot);
          announce_rows(slot);
        },
        spare);
    return add_up(out, threads);
  }

 private:
  void announce_rows(Slot& slot) {
    const std::vector<int32_t>& rows = slot.table.touched();
    slot.part_starts.assign(parts.count + 2, 0);
    slot.by_part.resize(rows.size());
    const uint32_t size = uint32_t(parts.size);
    for (const int32_t row : rows) ++slot.part_starts[row / size + 2];
    std::partial_sum(slot.part_starts.begin(), slot.part_starts.end(), slot.part_starts.begin());
    for (size_t entry = 0; entry < rows.size(); ++entry) {
      slot.by_part[slot.part_starts[rows[entry] / size + 1]++] = int32_t(entry);
      __atomic_fetch_or(&present[rows[entry] / 64], uint64_t(1) << rows[entry] % 64, __ATOMIC_RELAXED);
    }
  }

  GradientTotals add_up(const GradientArrays& out, int threads) {
    GradientTotals totals{0, 0};
    for (int s = 0; s < used; ++s) {
      totals.loss += slots[s].loss;
      if (!slots[s].table.whole() || !parts.rows) continue;
      std::fill(present.begin(), present.end(), ~uint64_t(0));
      present.back() >>= -parts.rows & 63;
    }
    rows_before.resize(present.size() + 1);
    for (size_t word = 0; word < present.size(); ++word) {
      rows_before[word + 1] = rows_before[word] + __builtin_popcountll(present[word]);
    }
    totals.rows = rows_before.back();
    require(out.rows.size >= totals.rows && out.values.size >= totals.rows * dim,
            "no room for the table's gradient");
    parallel_for(parts.count + divide_up(out.dense.size, MERGE_PIECE), threads, [&](Index task) {
      if (task < parts.count)
        add_up_rows(out, int(task));
      else
        add_up_dense(out.dense, (task - parts.count) * MERGE_PIECE);
    });
    return totals;
  }

  void add_up_dense(Out dense, Index first) const {
    for_vectors(std::min(MERGE_PIECE, dense.size - first), [&](Index i, int count) {
      Floats sum = {};
      for (int s = 0; s < used; ++s) sum += load_first(slots[s].dense + first + i, count);
      store_first(dense.data + first + i, sum, count);
    });
  }

  void add_up_rows(const GradientArrays& out, int part) const {
    const Index first = parts.begin(part), last = parts.end(part);
    const Index begin = rows_before[first / 64], end = rows_before[divide_up(last, 64)];
    for (int s = 0; s < used; ++s) {  // most lie in another core's cache
      for (int i = slots[s].part_starts[part]; i < slots[s].part_starts[part + 1]; ++i)
        slots[s].table.fetch_entry(slots[s].by_part[i]);
    }
    for (Index word = first / 64, at = begin; at < end; ++word) {
      for (uint64_t bits = present[word]; bits; bits &= bits - 1)
        out.rows[at++] = int32_t(word * 64 + __builtin_ctzll(bits));
    }
    // Summed in aligned rows first: adding into the caller's, which overlap within vectors, stalls on each
    // store.
    const Matrix totals = Matrix::zeros(Arena::of_thread(), end - begin, vectors_for(dim));
    const auto add = [&](Index at, const Floats* sums) {
      for (int v = 0; v < totals.stride; ++v) totals[at - begin][v] += sums[v];
    };
    for (int s = 0; s < used; ++s) {
      const Slot& slot = slots[s];
      if (slot.table.whole()) {
        for (Index row = first; row < last; ++row) add(row, slot.table.entries()[row]);
      }
      for (int i = slot.part_starts[part]; i < slot.part_starts[part + 1]; ++i) {
        const int32_t entry = slot.by_part[i], row = slot.table.touched()[entry];
        const uint64_t lower = present[row / 64] & ((uint64_t(1) << row % 64) - 1);
        add(rows_before[row / 64] + __builtin_popcountll(lower), slot.table.entries()[entry]);
      }
    }
    for (Index at = begin; at < end; ++at) {
      for_vectors(dim, [&](Index f, int count) {
        store_first(out.values.data + at * dim + f, totals[at - begin][f / LANES], count);
      });
    }
  }
};

}  // namespace sasrec
