// The op driver: a parallel loop around one stage, on the caller's [T, D] arrays.
#pragma once

#include "step.h"

namespace sasrec {

// One call of an op. Forward writes `results` from `inputs`. Backward, which has `upstream` gradients,
// replays what it needs of forward, and writes the inputs' gradients to `results` and the parameters' to
// `gradients`.
class Call {
 public:
  std::vector<In> inputs, upstream;
  std::vector<Out> results;
  GradientArrays gradients;
  Ids row_ids;
  int64_t key;
  Index tokens;
  int dim, threads;

  bool backward() const { return !upstream.empty(); }

  // Every array is [T, D], but for `scores` wide ones. An optional input is last, and may be left out.
  void expect(size_t input_count, size_t output_count, Index output_width) const {
    require(tokens >= 0 && dim > 0 && inputs.size() == input_count, "the op's inputs");
    require((backward() ? upstream.size() : results.size()) == output_count, "the op's outputs");
    require(!backward() || results.size() == input_count, "the op's gradients");
    for (const In& array : inputs) array.exactly(tokens * dim, "an input's size");
    for (const In& array : upstream) array.exactly(tokens * output_width, "a gradient's size");
    for (const Out& array : results)
      array.exactly(tokens * (backward() ? dim : output_width), "a result's size");
  }

  Dropout dropout(double rate, int site) const {
    require(0 <= rate && rate < 1 && (!rate || row_ids.size == tokens), "dropout");
    return {rate, key, site};
  }

  const uint32_t* tile_row_ids(const Tile& tile) const {
    return tile.gather(as_words(row_ids.optional(tokens, "row ids")));
  }

  Matrix read(const Tile& tile, const std::vector<In>& arrays, int first, int count = 1) const {
    const Matrix stacked = tile.matrix(count * dim);
    for (int i = 0; i < count; ++i) tile.read_into(stacked.from(i * dim), arrays[first + i].data, dim);
    return stacked;
  }

  void write(const Tile& tile, Matrix stacked, int first, int count = 1) const {
    for (int i = 0; i < count; ++i) tile.write(results[first + i].data, stacked.from(i * dim), dim);
  }

  // Calls body(tile, slot) on every tile; there is no slot going forward. Gives the table rows written.
  template <class Body>
  Index run(const Sequences& sequences, Index dense_size, Index table_rows, Index rows_a_token,
            Body body) const {
    const Schedule schedule(sequences, threads, 0);
    if (!backward()) {
      schedule.visit_all(threads, Purpose::inference, [&](const Tile& tile) { body(tile, nullptr); });
      return 0;
    }
    gradients.dense.exactly(dense_size, "the flat gradient's size");
    const auto touches = [&](int chunk) { return schedule.tokens_in(chunk) * rows_a_token; };
    const auto through = [&](int chunk, Slot& slot) {
      schedule.visit_chunk(chunk, Purpose::replay, [&](const Tile& tile) { body(tile, &slot); });
    };
    return Gradients::of_thread()
        .collect(schedule.chunks(), threads, gradients, table_rows, dim, touches, through)
        .rows;
  }

  template <class Body>
  void run_by_token(Index dense_size, Body body) const {
    run(Pieces(tokens).sequences(), dense_size, 0, 0, body);
  }
};

inline Table table_of(In array, int dim) {
  require(dim > 0 && array.size % dim == 0 && array.size / dim < 1 << 30, "a table's size");
  return {array.data, array.size / dim, dim};
}

// Takes an op's parameters from a list, checks their sizes, and lays their gradients end to end likewise.
class Parameters {
  const std::vector<In>& arrays;
  size_t next = 0;

  In take() { return require(next < arrays.size(), "too few parameters"), arrays[next++]; }

 public:
  Index dense_size = 0;

  explicit Parameters(const std::vector<In>& all) : arrays(all) {}

  Table table(int dim) { return table_of(take(), dim); }

  // With no `outputs`, the bias says how many there are.
  Affine optional(int inputs, int outputs) {
    const In weight = take(), bias = take();
    if (!weight.size) return {};
    if (!outputs) outputs = int(std::min<Index>(bias.size, INT32_MAX));
    const Affine layer{weight.exactly(Index(outputs) * inputs, "a weight's size"),
                       bias.exactly(outputs, "a bias's size"),
                       outputs,
                       inputs,
                       dense_size,
                       dense_size + weight.size};
    dense_size += weight.size + bias.size;
    return layer;
  }

  Affine layer(int inputs, int outputs) {
    const Affine found = optional(inputs, outputs);
    return require(bool(found), "a layer is missing"), found;
  }

  FfnLayers ffn(int dim) {
    const Affine norm = layer(1, dim), up = layer(dim, 0);
    return {norm, up, layer(up.outputs, dim)};
  }

  Embeddings embeddings(int dim, size_t column_count, float scale, float eps) {
    const Table items = table(dim);
    require(items.rows > 0, "the item table is empty");
    std::vector<ColumnTable> columns;
    while (columns.size() < column_count) {
      columns.push_back({table(dim), dense_size});
      dense_size += columns.back().table.rows * dim;
    }
    return {items, columns, optional(1, dim), scale, eps};
  }
};

inline Index embed_op(const Call& call, const std::vector<In>& weights, Ids items,
                      const std::vector<Ids>& columns, float scale, float eps, double rate, int site) {
  call.expect(0, 1, call.dim);
  Parameters parameters(weights);
  const Embeddings layers = parameters.embeddings(call.dim, columns.size(), scale, eps);
  const Pieces pieces(call.tokens);
  const Sequences sequences = pieces.sequences();
  const Tokens batch(layers, items, columns, {}, {sequences.offsets, sequences.count + 1}, {});
  const Dropout dropout = call.dropout(rate, site);
  return call.run(sequences, parameters.dense_size, layers.items.rows, 1, [&](const Tile& tile, Slot* slot) {
    Embed stage(tile, layers, dropout, tile.gather(batch.items), batch.columns, call.tile_row_ids(tile));
    const Matrix y = stage.forward(tile);
    if (slot)
      stage.backward(tile, *slot, call.read(tile, call.upstream, 0));
    else
      call.write(tile, y, 0);
  });
}

// The residual is a fourth output only in the paper's wiring: otherwise it is the input itself.
inline void qkv_op(const Call& call, const std::vector<In>& weights, Wiring wiring, float eps) {
  const bool paper = wiring == Wiring::paper;
  call.expect(1, 3 + paper, call.dim);
  Parameters parameters(weights);
  const Affine norm =
      wiring == Wiring::post ? parameters.optional(1, call.dim) : parameters.layer(1, call.dim);
  const Affine projections = parameters.layer(call.dim, 3 * call.dim);
  call.run_by_token(parameters.dense_size, [&](const Tile& tile, Slot* slot) {
    Qkv stage(norm, projections, wiring, eps);
    const Matrix qkv = stage.forward(tile, call.read(tile, call.inputs, 0));
    if (slot) {
      const Matrix flow = paper ? call.read(tile, call.upstream, 3) : tile.zeros(call.dim);
      stage.backward(tile, slot->dense, flow, call.read(tile, call.upstream, 0, 3));
      call.write(tile, flow, 0);
    } else {
      call.write(tile, qkv, 0, 3);
      if (paper) call.write(tile, stage.residual, 3);
    }
  });
}

inline void attention_op(const Call& call, Ids offsets, In key_bias, int heads, int span, double rate,
                         int site) {
  call.expect(3, 1, call.dim);
  require(heads > 0 && call.dim % heads == 0, "heads");
  require(span > 0, "the attention span");
  const float* const bias = key_bias.optional(call.tokens, "key bias");
  const Dropout dropout = call.dropout(rate, site);
  call.run(Sequences(offsets, call.tokens), 0, 0, 0, [&](const Tile& tile, Slot* slot) {
    Attention stage(heads, call.dim / heads, span, dropout, call.tile_row_ids(tile), tile.gather(bias));
    const Matrix y = stage.forward(tile, call.read(tile, call.inputs, 0, 3));
    if (slot)
      call.write(tile, stage.backward(tile, call.read(tile, call.upstream, 0)), 0, 3);
    else
      call.write(tile, y, 0);
  });
}

inline void attention_out_op(const Call& call, const std::vector<In>& weights, float eps, double rate,
                             int site) {
  const bool residual = call.inputs.size() > 1;
  call.expect(1 + residual, 1, call.dim);
  Parameters parameters(weights);
  const Affine projection = parameters.optional(call.dim, call.dim), norm = parameters.optional(1, call.dim);
  const Dropout dropout = call.dropout(rate, site);
  call.run_by_token(parameters.dense_size, [&](const Tile& tile, Slot* slot) {
    BranchEnd stage(projection, call.dim, Norm(norm, eps), dropout, call.tile_row_ids(tile));
    const Matrix skipped = residual && (norm || !slot) ? call.read(tile, call.inputs, 1) : Matrix{};
    const Matrix y = stage.forward(tile, call.read(tile, call.inputs, 0), skipped);
    if (!slot) return call.write(tile, y, 0);
    const Matrix flow = call.read(tile, call.upstream, 0);
    call.write(tile, stage.backward(tile, slot->dense, flow), 0);
    if (residual) call.write(tile, flow, 1);
  });
}

// For a stage with one input, whose backward works in place. make(tile) gives the stage.
template <class Make, class Backward>
void single_input_op(const Call& call, Index dense_size, Make make, Backward backward) {
  call.expect(1, 1, call.dim);
  call.run_by_token(dense_size, [&](const Tile& tile, Slot* slot) {
    auto stage = make(tile);
    Matrix result = stage.forward(tile, call.read(tile, call.inputs, 0));
    if (slot) backward(stage, tile, slot->dense, result = call.read(tile, call.upstream, 0));
    call.write(tile, result, 0);
  });
}

inline void ffn_op(const Call& call, const std::vector<In>& weights, FfnForm form, double inner_rate,
                   double outer_rate, int site) {
  Parameters parameters(weights);
  const FfnLayers layers = parameters.ffn(call.dim);
  const Dropout inner = call.dropout(inner_rate, site), outer = call.dropout(outer_rate, site + 1);
  single_input_op(
      call, parameters.dense_size,
      [&](const Tile& tile) { return Ffn(layers, form, inner, outer, call.tile_row_ids(tile)); },
      [](const Ffn& stage, const Tile& tile, float* gradient, Matrix flow) {
        stage.backward(tile, gradient, flow);
      });
}

inline void layer_norm_op(const Call& call, const std::vector<In>& weights, float eps) {
  Parameters parameters(weights);
  const Affine layer = parameters.layer(1, call.dim);
  single_input_op(
      call, parameters.dense_size, [&](const Tile&) { return Norm(layer, eps); },
      [](const Norm& stage, const Tile& tile, float* gradient, Matrix flow) {
        stage.backward(tile, gradient, flow, flow);
      });
}

inline Index sampled_scores_op(const Call& call, const std::vector<In>& weights, Ids ids, int count) {
  require(count >= 0, "the number of ids");
  call.expect(1, 1, count);
  const Table table = Parameters(weights).table(call.dim);
  check_ids(ids.exactly(call.tokens * count, "ids"), ids.size, table.rows, "an id is out of range");
  return call.run(Pieces(call.tokens).sequences(), 0, table.rows, count, [&](const Tile& tile, Slot* slot) {
    const ScoredTable target{table, false, slot ? &slot->table : nullptr, 0};
    OwnRows rows(tile.arena, target, count);
    const Matrix states = Matrix::zeros(tile.arena, LANES, vectors_for(call.dim));
    const Matrix dstates = Matrix::take(tile.arena, LANES, states.stride);
    for_vectors(tile.tokens, [&](Index first, int tokens) {
      const auto for_scores = [&](auto body) {
        for (int lane = 0; lane < tokens; ++lane) {
          for (int k = 0; k < count; ++k) body(lane, k, Index(tile.sources[first + lane]) * count + k);
        }
      };
      const auto for_features = [&](auto body) {
        for (int lane = 0; lane < tokens; ++lane) {
          const Index row = Index(tile.sources[first + lane]) * call.dim;
          for_vectors(call.dim, [&](Index f, int n) { body(lane, f / LANES, row + f, n); });
        }
      };
      std::fill_n(rows.ids, count, Ints{});
      for_scores([&](int lane, int k, Index at) { rows.ids[k][lane] = ids[at]; });
      for_features(
          [&](int lane, Index v, Index at, int n) { states[lane][v] = load_first(&call.inputs[0][at], n); });
      if (!slot) {
        rows.forward(states);
        return for_scores([&](int lane, int k, Index at) { call.results[0][at] = rows.scores[k][lane]; });
      }
      for_scores([&](int lane, int k, Index at) { rows.dscores[k][lane] = call.upstream[0][at]; });
      std::fill(dstates[0], dstates[LANES], Floats{});
      rows.backward_states(dstates, tokens);
      rows.backward_rows(states, tokens);
      for_features([&](int lane, Index v, Index at, int n) {
        store_first(&call.results[0][at], dstates[lane][v], n);
      });
    });
  });
}

// The loss on its own. It always works out its gradients, as they come from the same pass.
inline GradientTotals loss_op(In hidden, Table table, const Sequences& sequences, const Objective& objective,
                              Out dhidden, const GradientArrays& out, int threads) {
  hidden.exactly(Index(sequences.tokens) * table.dim, "states");
  dhidden.exactly(hidden.size, "the states' gradient");
  const Schedule schedule(sequences, threads, 0, true);
  const auto touches = [&](int chunk) {
    return objective.touches(schedule.tokens_in(chunk), schedule.sequences_in(chunk));
  };
  const auto through = [&](int chunk, Slot& slot) {
    const Scoring scoring(objective, table, slot.table, 0);
    schedule.visit_chunk(chunk, Purpose::training, [&](const Tile& tile) {
      tile.write(dhidden.data, Loss(tile, scoring).run(tile.read(hidden.data, table.dim), slot.loss),
                 table.dim);
    });
    scoring.finish();
  };
  return Gradients::of_thread().collect(schedule.chunks(), threads, out, table.rows, table.dim, touches,
                                        through);
}

}  // namespace sasrec
