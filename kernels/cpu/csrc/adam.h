// The update. sasrec_fast/ops/definition/adam.py defines it.
//
// Dense Adam moves every row of the item tables in every step, and is then bound by memory. So a row with no
// gradient may put its updates off until it is next read, and take them all at once, in registers. That gives
// the same bits, whenever it happens.
#pragma once

#include <cmath>
#include <numeric>
#include <tuple>

#include "checks.h"
#include "functions.h"
#include "muon.h"
#include "parallel.h"

namespace sasrec {

struct AdamSettings {
  double beta1, beta2, eps, weight_decay, clip, fade;
  bool lazy;
  MuonSettings muon;
};

// How many of Muon's matrices a tensor holds (0 leaves it to Adam), their rows and columns, and their gain.
using MuonShape = std::tuple<int, int, int, double>;

class Adam {
  static constexpr Index PIECE = 1 << 14;  // numbers in one task
  // Updates are put off in a step that touches no more than one row in this many.
  static constexpr Index SPARSE_FROM = 4;

  // A run of numbers to update, and where its gradient and moments start in the flat arrays.
  struct Piece {
    float* values;
    Index offset, size;
    bool decays;
  };

  struct MuonMatrix {
    float* values;
    Index offset;
    int rows, columns;
    double gain;
  };

  // What a lazy row's missed steps come to: three factors, and how many more moves its momentum had in it.
  struct Arrears {
    float mean, square, kept, moves;
  };

  struct Update {
    float gradient_scale, mean_rate, square_rate, twice_eps, kept, twice_step;

    ALWAYS_INLINE Floats moved(Floats value, Floats mean, Floats square) const {
      return multiply_add(mean / twice_sqrt_plus(square, splat(twice_eps)), splat(-twice_step), value);
    }

    // From how far the gradient is from its mean, and its square from that one's.
    ALWAYS_INLINE void advance(Floats& value, Floats& mean, Floats& square, Floats gap,
                               Floats square_gap, bool decays = true) const {
      mean = multiply_add(gap, splat(mean_rate), mean);
      square = multiply_add(square_gap, splat(square_rate), square);
      value = moved(decays ? value * kept : value, mean, square);
    }

    ALWAYS_INLINE void operator()(float* values, const float* gradient, float* means, float* squares,
                                  Index size, const Arrears* owed = nullptr) const {
      const Update u = *this;
      for_vectors(size, [&](Index i, int count) __attribute__((always_inline)) {
        const Floats g = load_first(gradient + i, count) * u.gradient_scale;
        Floats mean = load_first(means + i, count), square = load_first(squares + i, count);
        Floats value = load_first(values + i, count);
        if (owed) {
          value = u.moved(value * owed->kept, mean * owed->moves, square);
          mean *= owed->mean, square *= owed->square;
        }
        u.advance(value, mean, square, g - mean, multiply_add(g, g, -square));
        store_first(means + i, mean, count);
        store_first(squares + i, square, count);
        store_first(values + i, value, count);
      });
    }
  };

  AdamSettings settings;
  std::vector<Piece> pieces;
  std::vector<MuonMatrix> matrices;
  std::vector<Out> tables;
  float *dense_moments, *table_moments;
  int32_t* row_steps;
  Index dense_size = 0, table_rows;
  int dim;
  RowParts parts;
  std::vector<Update> put_off;
  std::vector<uint32_t> taken;   // how many of those each row has had
  std::vector<uint64_t> wanted;  // a bit for each row
  // Spare time goes round the rows in runs, at most once in a step so that no two threads meet.
  static constexpr Index SPARE_RUN = 16;
  std::atomic<Index> next_run{0};
  Index last_run = 0;

 public:
  Adam(const std::vector<Out>& dense, const std::vector<bool>& decays, const std::vector<MuonShape>& shapes,
       const std::vector<Out>& item_tables, int width, Out dense_state, Out table_state, Array<int32_t> steps,
       AdamSettings how)
      : settings(how), tables(item_tables), dim(width) {
    require(dense.size() == decays.size() && dense.size() == shapes.size() && !tables.empty() && dim > 0 &&
                tables[0].size >= dim,
            "Adam's parameters");
    for (size_t i = 0; i < dense.size(); dense_size += dense[i++].size) {
      const auto [stacked, rows, columns, gain] = shapes[i];
      if (stacked) {
        const Index size = Index(rows) * columns;
        require(stacked > 0 && rows > 0 && columns > 0 && dense[i].size % stacked == 0 &&
                    dense[i].size / stacked == size,
                "a matrix's shape");
        for (Index first = 0; first < dense[i].size; first += size)
          matrices.push_back({dense[i].data + first, dense_size + first, rows, columns, gain});
        continue;
      }
      for (Index first = 0; first < dense[i].size; first += PIECE) {
        pieces.push_back(
            {dense[i].data + first, dense_size + first, std::min(PIECE, dense[i].size - first), decays[i]});
      }
    }
    table_rows = tables[0].size / dim;
    parts = RowParts(all_rows());
    for (const Out& table : tables) table.exactly(table_rows * dim, "a table's size");
    dense_moments = dense_state.exactly(2 * dense_size, "Adam's moments");
    table_moments = table_state.exactly(2 * all_rows() * dim, "Adam's moments");
    row_steps = steps.exactly(settings.lazy ? all_rows() : 0, "Adam's row steps");
    for (const Out& table : tables) prefer_huge_pages(table.data, table.size * sizeof(float), true);
    prefer_huge_pages(table_moments, table_state.size * sizeof(float), true);
  }

  // Changes nothing, and says so, if the gradient is not finite. `bf16` is for Muon's products. After
  // `may_put_off`, the tables and their moments are right only where `catch_up` has been, until `settle`.
  bool apply(In dense, Ids rows, In values, double rate, int64_t step, int threads, bool bf16 = false,
             bool may_put_off = false) {
    require(!bf16 || has_bf16(), "this processor has no bf16 products");
    dense.exactly(dense_size, "the flat gradient's size");
    values.exactly(rows.size * dim, "the table's gradient");
    check_ids(rows.data, rows.size, all_rows(), "a gradient's row is out of range");
    require(
        std::adjacent_find(rows.data, rows.data + rows.size, std::greater_equal<>()) == rows.data + rows.size,
        "a gradient's rows must ascend");
    require(0 <= step && (step < INT32_MAX || !settings.lazy), "the step's number");
    const double norm = gradient_norm(dense, rows, values, threads);
    if (!std::isfinite(norm)) return false;

    // Both bias corrections are folded into the step size and eps.
    const double root = std::sqrt(1 - std::pow(settings.beta2, step + 1));
    const Update update{float(0 < settings.clip && settings.clip < norm ? settings.clip / norm : 1),
                        float(1 - settings.beta1),
                        float(1 - settings.beta2),
                        float(2 * settings.eps * root),
                        float(1 - rate * settings.weight_decay),
                        float(2 * rate * root / (1 - std::pow(settings.beta1, step + 1)))};
    const bool puts_off = may_put_off && !settings.lazy && rows.size * SPARSE_FROM <= all_rows();
    if (puts_off)
      taken.resize(all_rows());
    else
      settle(threads);
    // A multiple of 16 rows starts on a cache line at any width.
    const Index band = divide_up(PIECE, 16 * dim) * 16, bands = divide_up(table_rows, band);
    const Index table_tasks = settings.lazy || puts_off ? parts.count : bands * Index(tables.size());
    const Index matrix_tasks = Index(matrices.size());  // the longest, so they start first
    parallel_for(matrix_tasks + table_tasks + Index(pieces.size()), threads, [&](Index task) {
      if (task < matrix_tasks) return update_matrix(update, matrices[task], dense, rate, bf16);
      task -= matrix_tasks;
      if (task >= table_tasks) {
        const Piece& piece = pieces[task - table_tasks];
        Update own = update;
        if (!piece.decays) own.kept = 1;
        float* const means = dense_moments + piece.offset;
        own(piece.values, dense.data + piece.offset, means, means + dense_size, piece.size);
      } else if (settings.lazy) {
        update_lazily(update, int32_t(step), rows, values, task);
      } else if (puts_off) {
        update_touched(update, rows, values, task);
      } else {
        // Back and forth: if the cache holds only part of the table, that is the part that comes first.
        if (step % 2) task = table_tasks - 1 - task;
        const Index first = task % bands * band;
        update_band(update, rows, values, task / bands * table_rows + first,
                    std::min(band, table_rows - first));
      }
    });
    if (puts_off) put_off.push_back(update);
    return true;
  }

  // Brings up to date the rows that a step is about to read: of the first table, and of the last.
  void catch_up(const std::vector<Ids>& inputs, const std::vector<Ids>& scored, int threads) {
    if (put_off.empty()) return;
    wanted.assign(divide_up(all_rows(), 64), 0);
    const auto mark = [&](Ids ids, Index first) {
      check_ids(ids.data, ids.size, table_rows, "an item is out of range");
      for (Index i = 0; i < ids.size; ++i)
        wanted[(first + ids[i]) / 64] |= uint64_t(1) << (first + ids[i]) % 64;
    };
    const int32_t pad = 0;  // which idle lanes read
    mark({&pad, 1}, 0), mark({&pad, 1}, all_rows() - table_rows);
    next_run = std::min<Index>(next_run, last_run);
    last_run = next_run + divide_up(all_rows(), SPARE_RUN);
    for (const Ids ids : inputs) mark(ids, 0);
    for (const Ids ids : scored) mark(ids, all_rows() - table_rows);
    parallel_for(parts.count, threads, [&](Index part) {
      int32_t* const rows = Arena::of_thread().take<int32_t>(parts.size);
      Index count = 0;
      for (Index word = parts.begin(part) / 64; word * 64 < parts.end(part); ++word) {
        for (uint64_t bits = wanted[word]; bits; bits &= bits - 1)
          rows[count++] = int32_t(word * 64 + __builtin_ctzll(bits));
      }
      for_rows_of({rows, count}, part, [&](Index, Index row) { replay(row); });
    });
  }

  // Spare work for the step after a `catch_up`. That step's own rows are up to date, so they are left alone.
  bool catch_up_some() {
    const Index run = put_off.empty() ? last_run : next_run++;
    if (run >= last_run) return false;
    const Index first = run % divide_up(all_rows(), SPARE_RUN) * SPARE_RUN;
    for (Index row = first; row < std::min(all_rows(), first + SPARE_RUN); ++row) replay(row);
    return true;
  }

  void settle(int threads) {
    if (put_off.empty()) return;
    parallel_for(parts.count, threads, [&](Index part) {
      for (Index row = parts.begin(part); row < parts.end(part); ++row) replay(row), taken[row] = 0;
    });
    put_off.clear();
  }

 private:
  Index all_rows() const { return table_rows * Index(tables.size()); }
  float* row_values(Index row) const {
    return row < table_rows ? &tables[0][row * dim] : &tables[row / table_rows][row % table_rows * dim];
  }
  float* row_means(Index row) const { return table_moments + row * dim; }
  float* row_squares(Index row) const { return table_moments + (all_rows() + row) * dim; }

  // Which of the ascending `rows` are a part's.
  std::pair<Index, Index> places(Ids rows, Index part) const {
    const auto place = [&](Index row) { return std::lower_bound(rows.data, rows.data + rows.size, row); };
    return {place(parts.begin(part)) - rows.data, place(parts.end(part)) - rows.data};
  }

  // Calls body(its place in `rows`, row) on a part's rows. In a large table each is a cache miss.
  template <class Body>
  ALWAYS_INLINE void for_rows_of(Ids rows, Index part, Body body) const {
    constexpr Index AHEAD = 6;
    const auto [first, last] = places(rows, part);
    for (Index i = first - AHEAD; i < last; ++i) {
      if (i + AHEAD < last) {
        const Index row = rows[i + AHEAD];
        for (const float* start : {row_values(row), row_means(row), row_squares(row)})
          prefetch_row(start, dim);
        settings.lazy ? prefetch(row_steps + row) : prefetch(&taken[row]);
      }
      if (i >= first) body(i, Index(rows[i]));
    }
  }

  static double sum_of_squares(const float* data, Index size) {
    double total = 0;
    for (Index first = 0; first < size; first += PIECE) {
      Floats even = {}, odd = {};
      for_vectors(std::min(PIECE, size - first), [&](Index i, int count) {
        const Floats x = load_first(data + first + i, count);
        even = std::exchange(odd, even + x * x);
      });
      total += sum_lanes(even + odd);
    }
    return total;
  }

  double gradient_norm(In dense, Ids rows, In values, int threads) const {
    std::vector<double> sums(parts.count + divide_up(dense.size, PIECE));
    parallel_for(Index(sums.size()), dense.size + values.size > 2 * PIECE ? threads : 1, [&](Index task) {
      if (task < parts.count) {
        const auto [first, last] = places(rows, task);
        sums[task] = sum_of_squares(values.data + first * dim, (last - first) * dim);
      } else {
        const Index first = (task - parts.count) * PIECE;
        sums[task] = sum_of_squares(dense.data + first, std::min(PIECE, dense.size - first));
      }
    });
    return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.));
  }

  void update_matrix(const Update u, const MuonMatrix& matrix, In dense, double rate, bool bf16) const {
    float *const means = dense_moments + matrix.offset, *const values = matrix.values;
    const float* const gradient = dense.data + matrix.offset;
    Orthogonaliser direction(matrix.rows, matrix.columns, bf16);
    direction.fill([=](Index i, int count) {
      const Floats g = load_first(gradient + i, count) * u.gradient_scale,
                   before = load_first(means + i, count);
      const Floats mean = before + (g - before) * u.mean_rate;
      store_first(means + i, mean, count);
      return mean + (g - mean) * u.mean_rate;
    });
    direction.run(settings.muon);
    const float size = float(rate * settings.muon.rate_factor * matrix.gain);
    direction.drain([=](Index i, int count, Floats move) {
      store_first(values + i, load_first(values + i, count) * u.kept - move * size, count);
    });
  }

  // Every row of a band. The few with a gradient are copied into zeros, so that the update is one flat loop.
  void update_band(const Update& update, Ids rows, In values, Index first, Index count) const {
    constexpr Index RUN = 32;
    float* const gradient = Arena::of_thread().zeros<float>(RUN * dim);
    Index next = std::lower_bound(rows.data, rows.data + rows.size, first) - rows.data;
    for (Index row = first; row < first + count; row += RUN) {
      const Index end = std::min(row + RUN, first + count), begun = next;
      for (; next < rows.size && rows[next] < end; ++next)
        std::copy_n(&values[next * dim], dim, gradient + (rows[next] - row) * dim);
      update(row_values(row), gradient, row_means(row), row_squares(row), (end - row) * dim);
      for (Index i = begun; i < next; ++i) std::fill_n(gradient + (rows[i] - row) * dim, dim, 0.f);
    }
  }

  void update_touched(const Update& update, Ids rows, In values, Index part) {
    for_rows_of(rows, part, [&](Index i, Index row) {
      replay(row);
      update(row_values(row), &values[i * dim], row_means(row), row_squares(row), dim);
      ++taken[row];
    });
  }

  // Gives a row the updates that it has put off.
  void replay(Index row) {
    const Update *const first = put_off.data() + taken[row], *const last = put_off.data() + put_off.size();
    if (first == last) return;
    taken[row] = uint32_t(put_off.size());
    float* const arrays[] = {row_values(row), row_means(row), row_squares(row)};
    const int size = dim;
    for_strips(vectors_for(size), [&](int vector, auto width) __attribute__((always_inline)) {
      constexpr int WIDTH = decltype(width)::value;
      const auto count = [&](int v) {
        return v < WIDTH - 1 ? LANES : std::min(LANES, size - (vector + v) * LANES);
      };
      Floats state[WIDTH][3];
      UNROLL for (int v = 0; v < WIDTH; ++v) {
        UNROLL for (int a = 0; a < 3; ++a) state[v][a] =
            load_first(arrays[a] + (vector + v) * LANES, count(v));
      }
      with_flag(settings.weight_decay, [&](auto decays) __attribute__((always_inline)) {
        for (const Update* update = first; update < last; ++update) {
          UNROLL for (auto& [value, mean, square] : state)
              update->advance(value, mean, square, -mean, -square, decays);
        }
      });
      UNROLL for (int v = 0; v < WIDTH; ++v) {
        UNROLL for (int a = 0; a < 3; ++a)
            store_first(arrays[a] + (vector + v) * LANES, state[v][a], count(v));
      }
    });
  }

  void update_lazily(const Update& update, int32_t step, Ids rows, In values, Index part) const {
    const auto log2 = [](double share) { return float(std::log2(std::max(share, 1e-30))); };
    const Floats logs = {log2(settings.beta1), log2(settings.beta2), log2(update.kept), log2(settings.fade)};
    const float all_moves = float(settings.fade / (1 - settings.fade));
    for_rows_of(rows, part, [&](Index i, Index row) {
      const float* const gradient = &values[i * dim];
      if (std::all_of(gradient, gradient + dim, [](float g) { return g == 0; })) return;
      const Index missed = std::max<Index>(0, Index(step) - std::exchange(row_steps[row], step + 1));
      const Floats powers = exp2_nonpositive(logs * float(missed));
      const Arrears owed{powers[0], powers[1], powers[2], all_moves * (1 - powers[3])};
      update(row_values(row), gradient, row_means(row), row_squares(row), dim, missed ? &owed : nullptr);
    });
  }
};

}  // namespace sasrec
