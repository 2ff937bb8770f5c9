// Runs every stage of the cpu kernels on fixed inputs, without Python, and prints each result on a line.
// scripts/check-aarch64 compares what two builds print.
#include <cstdio>
#include <deque>

#include "adam.h"
#include "batching.h"
#include "ops.h"
#include "ranking.h"

using namespace sasrec;
using std::string;
using std::vector;

namespace {

constexpr int DIM = 50, HIDDEN = 37, HEADS = 2, ITEMS = 300, MAX_LEN = 300, NEGATIVES = 19, THREADS = 2;
constexpr int64_t KEY = -0x123456789ABCDEF1;
constexpr double RATE = 0.3;
constexpr int LENGTHS[] = {1, 2, 4, 5, 6, 9, 17, 18, 34, 66, 281}, SEQUENCES = std::size(LENGTHS);

// An array that lives as long as the program.
template <class T>
Array<T> room(Index size) {
  static std::deque<vector<T>> all;
  return {all.emplace_back(size).data(), size};
}

template <class T>
Array<const T> constant(Array<T> array) { return {array.data, array.size}; }

// Whole-number arithmetic and one rounding, so that every machine has the same inputs.
uint32_t next_below(uint32_t limit) {
  static uint64_t state = 1;
  return uint32_t((state = state * 6364136223846793005u + 1442695040888963407u) >> 33) % limit;
}

Out noise(Index size, float scale = 1) {
  const Out array = room<float>(size);
  for (Index i = 0; i < size; ++i) array[i] = float(int(next_below(2001)) - 1000) * (scale / 1024);
  return array;
}

template <class T>
void show(const string& name, Array<T> array) {
  std::printf("%s:%s:", name.c_str(), std::is_integral_v<T> ? "exact" : "real");
  for (Index i = 0; i < array.size; ++i) std::printf(" %.10g", double(array[i]));
  std::printf("\n");
}

// Parameters for layers of these shapes (inputs, outputs). A norm has one input.
vector<In> layers(std::initializer_list<std::pair<int, int>> shapes, vector<In> arrays = {}) {
  for (const auto& [inputs, outputs] : shapes) {
    arrays.push_back(constant(noise(inputs * outputs, inputs > 1 ? .25f : 1.f)));
    arrays.push_back(constant(noise(outputs, .25f)));
  }
  return arrays;
}

Index total_size(const vector<In>& arrays, size_t first = 0) {
  return first < arrays.size() ? arrays[first].size + total_size(arrays, first + 1) : 0;
}

GradientArrays gradient_room(Index dense) { return {room<float>(dense), room<int32_t>(ITEMS + 1), room<float>((ITEMS + 1) * DIM)}; }

// Builds may differ in which rows of zeros they list, so the table is shown whole.
void show_gradients(const string& name, const GradientArrays& found, Index rows) {
  const Out table = room<float>((ITEMS + 1) * DIM);
  for (Index i = 0; i < rows; ++i) std::copy_n(&found.values[i * DIM], DIM, &table[found.rows[i] * DIM]);
  if (found.dense.size) show(name + ", dense gradient", found.dense);
  if (rows) show(name + ", table gradient", table);
}

struct Batch {
  Ids items, positions, row_ids, offsets, targets;
  In key_bias;
  Ids seen_items;
  Bounds seen_starts, seen_ends;

  Batch() {
    const auto events = room<int32_t>(SEQUENCES * MAX_LEN), ascending = room<int32_t>(ITEMS / 3);
    const auto starts = room<int64_t>(SEQUENCES), ends = room<int64_t>(SEQUENCES), counts = room<int64_t>(SEQUENCES);
    for (Index i = 0; i < events.size; ++i) events[i] = 1 + next_below(ITEMS);
    for (Index i = 0; i < ascending.size; ++i) ascending[i] = 1 + 3 * i;
    for (int s = 0; s < SEQUENCES; ++s) starts[s] = s * MAX_LEN, ends[s] = starts[s] + LENGTHS[s], counts[s] = 9 * s;
    seen_items = constant(ascending), seen_starts = constant(room<int64_t>(SEQUENCES)), seen_ends = constant(counts);

    const Index tokens = std::accumulate(LENGTHS, LENGTHS + SEQUENCES, 0);  // a pad in place of each last event
    const auto ids = [&] { return room<int32_t>(tokens); };
    const PackArrays out{ids(), ids(), ids(), room<int32_t>(SEQUENCES + 1), ids(), room<float>(tokens)};
    pack({constant(events), constant(starts), constant(ends), SEQUENCES}, SEQUENCES, {MAX_LEN, PositionOrder::end, true, 0}, true, 3, out);
    items = constant(out.items), positions = constant(out.positions), row_ids = constant(out.row_ids);
    offsets = constant(out.offsets), targets = constant(out.targets), key_bias = constant(out.key_bias);
  }

  Sequences sequences() const { return {offsets, items.size}; }
  Ragged seen() const { return {seen_items, seen_starts, seen_ends, SEQUENCES}; }

  Ids negatives(Sharing sharing) const {
    const Index lists[] = {items.size, SEQUENCES, 1, 0};
    const auto drawn = room<int32_t>(lists[int(sharing)] * NEGATIVES);
    if (drawn.size) Negatives(KEY, NEGATIVES, ITEMS, seen(), {}).draw(sequences(), row_ids, sharing, 3, drawn, THREADS);
    return constant(drawn);
  }

  Objective objective(LossKind kind, Sharing sharing, bool cosine) const {
    return {kind, sharing, cosine, .5f, .75f, 1.f / 512, targets.data, negatives(sharing).data, NEGATIVES, seen(), nullptr};
  }
};

// Forward, then backward. `op` gives the table rows that it wrote.
template <class Op>
void check_op(const string& name, const Batch& batch, int inputs, int outputs, int width, Index dense_size, Op op) {
  const Index tokens = batch.items.size;
  Call call{{}, {}, {}, gradient_room(dense_size), batch.row_ids, KEY, tokens, DIM, THREADS};
  for (int i = 0; i < inputs; ++i) call.inputs.push_back(constant(noise(tokens * DIM)));
  for (int i = 0; i < outputs; ++i) call.results.push_back(room<float>(tokens * width));
  op(call);
  for (const Out& result : std::exchange(call.results, {})) {
    show(name + ", output", result);
    call.upstream.push_back(constant(noise(result.size)));
  }
  for (int i = 0; i < inputs; ++i) call.results.push_back(room<float>(tokens * DIM));
  show_gradients(name, call.gradients, op(call));
  for (const Out& result : call.results) show(name + ", input gradient", result);
}

void check_layers(const Batch& batch, In table) {
  const auto check = [&](const string& name, int inputs, int outputs, const vector<In>& weights, auto op) {
    check_op(name, batch, inputs, outputs, DIM, total_size(weights), [&](const Call& call) { return op(call, weights), 0; });
  };
  const auto embeddings = layers({{1, DIM}}, {table, constant(noise(MAX_LEN * DIM))});
  check_op("embed", batch, 0, 1, DIM, total_size(embeddings, 1), [&](const Call& call) {
    return embed_op(call, embeddings, batch.items, {batch.positions}, 2, 1e-8f, RATE, 1);
  });
  check("layer norm", 1, 1, layers({{1, DIM}}), [](auto& call, auto& weights) { layer_norm_op(call, weights, 1e-8f); });
  for (const int span : {2, 7, INT32_MAX}) {  // with 1, two gradients are 0 and have no relative error
    check("attention over " + std::to_string(span), 3, 1, {}, [&](auto& call, auto&) {
      attention_op(call, batch.offsets, batch.key_bias, HEADS, span, RATE, 2);
    });
  }
  check("attention out", 2, 1, layers({{DIM, DIM}, {1, DIM}}), [](auto& call, auto& weights) {
    attention_out_op(call, weights, 1e-8f, RATE, 3);
  });
  for (const Wiring wiring : {Wiring::paper, Wiring::pre, Wiring::post}) {
    const string kind = " " + std::to_string(int(wiring));
    const vector<In> norm = wiring == Wiring::post ? vector<In>(2) : layers({{1, DIM}});
    check("qkv" + kind, 1, 3 + (wiring == Wiring::paper), layers({{DIM, 3 * DIM}}, norm), [&](auto& call, auto& weights) {
      qkv_op(call, weights, wiring, 1e-8f);
    });
    check("ffn" + kind, 1, 1, layers({{1, DIM}, {DIM, HIDDEN}, {HIDDEN, DIM}}), [&](auto& call, auto& weights) {
      ffn_op(call, weights, {wiring, wiring == Wiring::post, true, 1e-8f}, RATE, RATE, 4);
    });
  }
  const Ids ids = batch.negatives(Sharing::position);
  check_op("sampled scores", batch, 1, 1, NEGATIVES, 0, [&](const Call& call) { return sampled_scores_op(call, {table}, ids, NEGATIVES); });
}

void check_losses(const Batch& batch, Table table) {
  const In hidden = constant(noise(batch.items.size * DIM));
  for (const Sharing sharing : {Sharing::position, Sharing::sequence, Sharing::batch, Sharing::catalogue}) {
    if (sharing != Sharing::catalogue) show("negatives " + std::to_string(int(sharing)), batch.negatives(sharing));
    for (const LossKind kind : {LossKind::bce, LossKind::bpr, LossKind::softmax}) {
      if (sharing == Sharing::catalogue && kind != LossKind::softmax) continue;
      const string name = "loss " + std::to_string(int(kind)) + " shared " + std::to_string(int(sharing));
      const GradientArrays found = gradient_room(0);
      const Out dhidden = room<float>(hidden.size);
      const Objective objective = batch.objective(kind, sharing, kind == LossKind::bpr);
      GradientTotals totals = loss_op(hidden, table, batch.sequences(), objective, dhidden, found, THREADS);
      show(name, Array<double>{&totals.loss, 1});
      show(name + ", input gradient", dhidden);
      show_gradients(name, found, totals.rows);
    }
  }
}

void check_step(const Batch& batch, Out table) {
  const vector<In> weights = layers({{1, DIM}, {1, DIM}, {DIM, 3 * DIM}, {DIM, DIM}, {1, DIM}, {DIM, HIDDEN}, {HIDDEN, DIM}, {1, DIM}},
                                    {constant(table), constant(noise(MAX_LEN * DIM))});
  Parameters parameters(weights);
  Network network{};
  network.embeddings = parameters.embeddings(DIM, 1, 2, 1e-8f);
  network.blocks.push_back({parameters.layer(1, DIM), parameters.layer(DIM, 3 * DIM), parameters.layer(DIM, DIM), parameters.ffn(DIM)});
  network.final_norm = parameters.layer(1, DIM), network.final_eps = 1e-8f;
  network.output = network.embeddings.items, network.tied = true, network.heads = HEADS, network.span = 21;
  network.form = {Wiring::paper, true, true, 1e-8f}, network.dense_size = parameters.dense_size;

  const Tokens tokens(network.embeddings, batch.items, {batch.positions}, batch.row_ids, batch.offsets, batch.key_bias);
  const Out last = room<float>(SEQUENCES * DIM);
  last_states(network, tokens, last, THREADS);
  show("last states", last);
  const GradientArrays found = gradient_room(network.dense_size);
  const Objective objective = batch.objective(LossKind::bce, Sharing::position, false);
  Network one_head = network;
  one_head.heads = 1;
  show_gradients("folded step", found, step_gradients(one_head, tokens, objective, {RATE, RATE, RATE, RATE, RATE}, KEY, false, found, THREADS).rows);
  const Index rows = step_gradients(network, tokens, objective, {RATE, RATE, RATE, RATE, RATE}, KEY, false, found, THREADS).rows;
  show_gradients("step", found, rows);

  for (const bool lazy : {false, true}) {
    const Out dense = noise(network.dense_size);
    Adam adam({dense}, {true}, {MuonShape{}}, {table}, DIM, room<float>(2 * dense.size),
                    room<float>(2 * table.size), room<int32_t>(lazy * table.size / DIM),
                    {.9, .98, 1e-3, .1, .5, .91, lazy});
    for (const int step : {0, 5})
      adam.apply(constant(found.dense), {found.rows.data, rows}, {found.values.data, rows * DIM}, .1, step, THREADS);
    show("adam, dense", dense), show("adam, table", table);
  }
}

// Scores are exact here, with many ties, and NaN for one item.
void check_ranking(const Batch& batch) {
  const Out users = noise(SEQUENCES * DIM, 2), table = noise((ITEMS + 1) * DIM, 2);
  for (const Out& array : {users, table}) std::transform(array.data, array.data + array.size, array.data, truncf);
  table[5 * DIM] = NAN;
  const auto items = room<int32_t>(SEQUENCES * 20), ranks = room<int32_t>(SEQUENCES);
  Ranker ranker{constant(users), {table.data, ITEMS + 1, DIM}, batch.seen_items, batch.seen_starts, batch.seen_ends, {}};
  ranker.top_k(20, {}, {}, room<float>(items.size), items, THREADS);
  ranker.rank({batch.targets.data, SEQUENCES}, ranks, 0, {}, {}, THREADS);
  show("top k", items), show("ranks", ranks);

  const Table scored{table.data, ITEMS + 1, DIM};
  const auto sketch = room<int32_t>(Sketch::size(scored)), alone = room<int32_t>(3);
  Sketch::draw(scored, sketch);
  Ranker({users.data, DIM}, scored, {}, {}, {}, {}).top_k(3, {}, {sketch.data, sketch.size}, room<float>(3), alone, 1);
  show("top k by a sketch", alone);
}

}  // namespace

int main() {
  const Batch batch;
  for (const Ids& ids : {batch.items, {batch.positions}, batch.row_ids, batch.offsets, batch.targets}) show("pack", ids);
  const Out table = noise((ITEMS + 1) * DIM, .25f);
  check_layers(batch, constant(table));
  check_losses(batch, {table.data, ITEMS + 1, DIM});
  check_step(batch, table);
  check_ranking(batch);
}
