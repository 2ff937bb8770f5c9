// The update. sasrec_fast/ops/adam.py defines it.
#pragma once

#include <cmath>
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
    float gradient_scale, mean_rate, square_rate, eps, kept, step_size;

    ALWAYS_INLINE Floats move(Floats mean, Floats square) const {
      return mean / (sqrt(square) + eps) * step_size;
    }

    ALWAYS_INLINE void operator()(float* values, const float* gradient, float* means, float* squares,
                                  Index size, const Arrears* owed = nullptr) const {
      const Update u = *this;
      for_vectors(size, [&](Index i, int count) {
        const Floats g = load_first(gradient + i, count) * u.gradient_scale;
        Floats mean = load_first(means + i, count), square = load_first(squares + i, count);
        Floats value = load_first(values + i, count);
        if (owed) {
          value = value * owed->kept - u.move(mean * owed->moves, square);
          mean *= owed->mean, square *= owed->square;
        }
        mean += (g - mean) * u.mean_rate;
        square += (g * g - square) * u.square_rate;
        store_first(means + i, mean, count);
        store_first(squares + i, square, count);
        store_first(values + i, value * u.kept - u.move(mean, square), count);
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
    for (const Out& table : tables) table.exactly(table_rows * dim, "a table's size");
    dense_moments = dense_state.exactly(2 * dense_size, "Adam's moments");
    table_moments = table_state.exactly(2 * all_rows() * dim, "Adam's moments");
    row_steps = steps.exactly(settings.lazy ? all_rows() : 0, "Adam's row steps");
    for (const Out& table : tables) prefer_huge_pages(table.data, table.size * sizeof(float), true);
    prefer_huge_pages(table_moments, table_state.size * sizeof(float), true);
  }

  // Changes nothing, and says so, if the gradient is not finite.
  bool apply(In dense, Ids rows, In values, double rate, int64_t step, int threads) const {
    dense.exactly(dense_size, "the flat gradient's size");
    values.exactly(rows.size * dim, "the table's gradient");
    check_ids(rows.data, rows.size, all_rows(), "a gradient's row is out of range");
    require(
        std::adjacent_find(rows.data, rows.data + rows.size, std::greater_equal<>()) == rows.data + rows.size,
        "a gradient's rows must ascend");
    require(0 <= step && (step < INT32_MAX || !settings.lazy), "the step's number");
    const double norm = std::sqrt(sum_of_squares(dense, threads) + sum_of_squares(values, threads));
    if (!std::isfinite(norm)) return false;

    // Both bias corrections are folded into the step size and eps.
    const double root = std::sqrt(1 - std::pow(settings.beta2, step + 1));
    const Update update{float(0 < settings.clip && settings.clip < norm ? settings.clip / norm : 1),
                        float(1 - settings.beta1),
                        float(1 - settings.beta2),
                        float(settings.eps * root),
                        float(1 - rate * settings.weight_decay),
                        float(rate * root / (1 - std::pow(settings.beta1, step + 1)))};
    // A multiple of 16 rows starts on a cache line at any width.
    const Index band = divide_up(PIECE, 16 * dim) * 16, bands = divide_up(table_rows, band);
    const Index table_tasks = settings.lazy ? divide_up(rows.size, band) : bands * Index(tables.size());
    const Index matrix_tasks = Index(matrices.size());  // the longest, so they start first
    parallel_for(matrix_tasks + table_tasks + Index(pieces.size()), threads, [&](Index task) {
      if (task < matrix_tasks) return update_matrix(update, matrices[task], dense, rate);
      task -= matrix_tasks;
      if (task >= table_tasks) {
        const Piece& piece = pieces[task - table_tasks];
        Update own = update;
        if (!piece.decays) own.kept = 1;
        float* const means = dense_moments + piece.offset;
        own(piece.values, dense.data + piece.offset, means, means + dense_size, piece.size);
      } else if (settings.lazy) {
        update_touched(update, int32_t(step), rows, values, task * band,
                       std::min(rows.size, (task + 1) * band));
      } else {
        // Back and forth: if the cache holds only part of the table, that is the part that comes first.
        if (step % 2) task = table_tasks - 1 - task;
        const Index first = task % bands * band;
        update_band(update, rows, values, task / bands * table_rows + first,
                    std::min(band, table_rows - first));
      }
    });
    return true;
  }

 private:
  Index all_rows() const { return table_rows * Index(tables.size()); }
  float* row_values(Index row) const {
    return row < table_rows ? &tables[0][row * dim] : &tables[row / table_rows][row % table_rows * dim];
  }
  float* row_means(Index row) const { return table_moments + row * dim; }
  float* row_squares(Index row) const { return table_moments + (all_rows() + row) * dim; }

  static double sum_of_squares(In array, int threads) {
    std::vector<double> sums(divide_up(array.size, PIECE));
    parallel_for(Index(sums.size()), sums.size() > 2 ? threads : 1, [&](Index piece) {
      const float* const data = array.data + piece * PIECE;
      Floats even = {}, odd = {};
      for_vectors(std::min(PIECE, array.size - piece * PIECE), [&](Index i, int count) {
        const Floats x = load_first(data + i, count);
        even = std::exchange(odd, even + x * x);
      });
      sums[piece] = sum_lanes(even + odd);
    });
    double total = 0;
    for (const double sum : sums) total += sum;
    return total;
  }

  void update_matrix(const Update u, const MuonMatrix& matrix, In dense, double rate) const {
    float *const means = dense_moments + matrix.offset, *const values = matrix.values;
    const float* const gradient = dense.data + matrix.offset;
    Orthogonaliser direction(matrix.rows, matrix.columns);
    direction.for_numbers([=](Index i, float& ahead) {
      const float g = gradient[i] * u.gradient_scale, mean = means[i] + (g - means[i]) * u.mean_rate;
      means[i] = mean, ahead = mean + (g - mean) * u.mean_rate;
    });
    direction.run(settings.muon);
    const float size = float(rate * settings.muon.rate_factor * matrix.gain);
    direction.for_numbers([=](Index i, float move) { values[i] = values[i] * u.kept - move * size; });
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

  void update_touched(const Update& update, int32_t step, Ids rows, In values, Index first,
                      Index last) const {
    constexpr Index AHEAD = 4;  // in a large table every row is a cache miss
    const auto log2 = [](double share) { return float(std::log2(std::max(share, 1e-30))); };
    const Floats logs = {log2(settings.beta1), log2(settings.beta2), log2(update.kept), log2(settings.fade)};
    const float all_moves = float(settings.fade / (1 - settings.fade));
    for (Index i = first; i < last; ++i) {
      const Index row = rows[i], coming = rows[std::min(i + AHEAD, last - 1)];
      for (int f = 0; f < dim; f += 16) {
        for (const float* start : {row_values(coming), row_means(coming), row_squares(coming)})
          __builtin_prefetch(start + f, 1);
      }
      __builtin_prefetch(row_steps + coming, 1);
      const float* const gradient = &values[i * dim];
      if (std::all_of(gradient, gradient + dim, [](float g) { return g == 0; })) continue;
      const Index missed = std::max<Index>(0, Index(step) - std::exchange(row_steps[row], step + 1));
      const Floats powers = exp2_nonpositive(logs * float(missed));
      const Arrears owed{powers[0], powers[1], powers[2], all_moves * (1 - powers[3])};
      update(row_values(row), gradient, row_means(row), row_squares(row), dim, missed ? &owed : nullptr);
    }
  }
};

}  // namespace sasrec
