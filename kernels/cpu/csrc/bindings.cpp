// The Python module. It is built once for each instruction set, under the name SASREC_MODULE, so that no code
// for one can end up running on a processor that only has another.
#define NB_DOMAIN SASREC_MODULE  // or their classes, which have the same names, would clash

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <map>

#include "adam.h"
#include "batching.h"
#include "followers.h"
#include "ops.h"
#include "peak.h"
#include "ranking.h"
#include "signals.h"

namespace nb = nanobind;
using namespace sasrec;

// An Array borrows a contiguous numpy array's memory for one call. This is several times quicker than
// nb::ndarray, which shows when a step takes under a millisecond.
template <class T>
struct nb::detail::type_caster<Array<T>> {
  NB_TYPE_CASTER(Array<T>, const_name("numpy.ndarray"))

  template <class... Rest>
  bool from_python(handle source, Rest...) noexcept {
    using Plain = std::remove_const_t<T>;
    Py_buffer view;
    if (PyObject_GetBuffer(source.ptr(), &view,
                           PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE))) {
      PyErr_Clear();
      return false;
    }
    const char* const kinds = std::is_same_v<Plain, float> ? "f" : std::is_same_v<Plain, bool> ? "?" : "ilq";
    const char* const format = view.format + (view.format[0] == '<' || view.format[0] == '=');
    const bool fits = view.itemsize == sizeof(T) && format[0] && std::strchr(kinds, format[0]) &&
                      reinterpret_cast<uintptr_t>(view.buf) % alignof(T) == 0;
    value = {view.len ? static_cast<T*>(view.buf) : nullptr, Index(view.len / sizeof(T))};
    PyBuffer_Release(&view);
    return fits;
  }
};

namespace {

using Weights = const std::vector<In>&;
using GradientArgument = std::tuple<Out, Array<int32_t>, Out>;
using RaggedArgument = std::tuple<Ids, Bounds, Bounds>;
using ExtrasArgument = std::tuple<In, RaggedArgument, In>;  // bias, items, bonuses
// Offsets, followers, strengths, traits, decays, and how many events are recent.
using TablesArgument = std::tuple<Bounds, Ids, In, In, In, int>;
using Columns = std::vector<Ids>;
using PackedArgument = std::tuple<Ids, Columns, Ids, Ids, In>;  // items, columns, row ids, offsets, key bias
using LayerArgument = std::tuple<int, std::string, In, In>;     // block or -1, name, weight, bias
// The input and output item tables; each small table, and whether it is learned; the layers.
using NetworkArgument = std::tuple<In, In, std::vector<std::pair<In, bool>>, std::vector<LayerArgument>>;
using TargetsArgument =
    std::tuple<Ids, Ids, RaggedArgument, In, Index>;  // targets, negatives, seen, log Q, count
using CallArgument = std::tuple<std::vector<In>, std::vector<In>, std::vector<Out>, GradientArgument, Ids,
                                int64_t, Index, int, int>;

template <class Choice>
Choice choose(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "an unknown option");
  return Choice(found - names.begin());
}

Wiring wiring_of(const std::string& name) { return choose<Wiring>(name, {"paper", "pre", "post"}); }
Sharing sharing_of(const std::string& name) {
  return choose<Sharing>(name, {"position", "sequence", "batch", "catalogue"});
}
GradientArrays unpack(const GradientArgument& a) { return {std::get<0>(a), std::get<1>(a), std::get<2>(a)}; }
Ragged unpack(const RaggedArgument& a, Index rows) {
  return {std::get<0>(a), std::get<1>(a), std::get<2>(a), rows};
}

Tokens unpack(const PackedArgument& argument, const Network& network) {
  const auto& [items, columns, row_ids, offsets, key_bias] = argument;
  return {network.embeddings, items, columns, row_ids, offsets, key_bias};
}

Call unpack(const CallArgument& argument) {
  const auto& [inputs, upstream, results, gradients, row_ids, key, tokens, dim, threads] = argument;
  return {inputs, upstream, results, unpack(gradients), row_ids, key, tokens, dim, threads};
}

FfnForm ffn_form(const std::string& wiring, const std::string& activation, bool residual, float eps) {
  return {wiring_of(wiring), choose<int>(activation, {"relu", "gelu"}) == 1, residual, eps};
}

struct LossForm {
  LossKind kind;
  Sharing sharing;
  int count;
  bool cosine;
  float temperature, factor;

  Objective on(const TargetsArgument& argument, const Sequences& sequences, Index rows) const {
    const auto& [targets, negatives, seen, log_q, target_count] = argument;
    const Index lists[] = {sequences.tokens, sequences.count, 1, 0};
    check_ids(targets.exactly(sequences.tokens, "targets"), targets.size, rows, "a target is out of range");
    check_ids(negatives.exactly(lists[int(sharing)] * count, "negatives"), negatives.size, rows,
              "a negative is out of range");
    const float weight = float(1. / double(std::max<Index>(1, target_count)));
    return {kind,
            sharing,
            cosine,
            temperature,
            factor,
            weight,
            targets.data,
            negatives.data,
            count,
            unpack(seen, sequences.count),
            log_q.optional(rows, "log Q")};
  }
};

// Layers by name. Their gradients lie end to end from `dense_size` on, in the order that the caller chose.
class NamedLayers {
  std::map<std::pair<int, std::string>, Affine> left;

 public:
  NamedLayers(const std::vector<LayerArgument>& layers, Index& dense_size) {
    for (const auto& [block, name, weight, bias] : layers) {
      const Index outputs = bias.size, inputs = outputs ? weight.size / outputs : 0;
      require(inputs && inputs * outputs == weight.size && std::max(inputs, outputs) <= INT32_MAX,
              "a layer's size");
      left[{block, name}] = {weight.data, bias.data,  int(outputs),
                             int(inputs), dense_size, dense_size + weight.size};
      dense_size += weight.size + bias.size;
    }
  }

  bool all_taken() const { return left.empty(); }

  // With no `outputs`, the bias says how many there are.
  Affine optional(int block, const char* name, int inputs, int outputs) {
    const auto found = left.extract({block, name});
    if (!found) return {};
    const Affine layer = found.mapped();
    return require(layer.inputs == inputs && (!outputs || layer.outputs == outputs), "a layer's size"), layer;
  }

  Affine take(int block, const char* name, int inputs, int outputs) {
    const Affine layer = optional(block, name, inputs, outputs);
    return require(bool(layer), "a layer is missing"), layer;
  }
};

void build_network(Network* self, const NetworkArgument& weights, const nb::kwargs& form) {
  const auto option = [&](const char* name, auto like) { return nb::cast<decltype(like)>(form[name]); };
  const int dim = option("dim", 0), heads = option("heads", 0), span = option("span", 0);
  const float eps = option("eps", 0.f);
  require(heads > 0 && dim % heads == 0, "heads");
  require(span > 0, "the attention span");
  const auto& [items, output, tables, named] = weights;
  Network network{};
  std::vector<ColumnTable> columns;
  for (const auto& [table, learned] : tables) {
    columns.push_back({table_of(table, dim), learned ? network.dense_size : -1});
    network.dense_size += learned * table.size;
  }
  NamedLayers layers(named, network.dense_size);
  network.embeddings = {table_of(items, dim), columns, layers.optional(-1, "embedding_norm", 1, dim),
                        option("scale", 0.f), eps};
  network.blocks.resize(option("blocks", size_t()));
  for (int b = 0; b < int(network.blocks.size()); ++b) {
    BlockLayers& block = network.blocks[b];
    block.attention_norm = layers.take(b, "attention_norm", 1, dim);
    block.qkv = layers.take(b, "qkv", dim, 3 * dim);
    block.out = layers.optional(b, "out", dim, dim);
    block.ffn.norm = layers.take(b, "ffn_norm", 1, dim);
    block.ffn.up = layers.take(b, "up", dim, 0);
    block.ffn.down = layers.take(b, "down", block.ffn.up.outputs, dim);
  }
  network.final_norm = layers.optional(-1, "final_norm", 1, dim);
  require(layers.all_taken(), "a layer that the kernels do not know");
  network.final_eps = option("final_eps", 0.f);
  network.tied = option("tied", true);
  network.output = table_of(output, dim);
  require(items.size > 0 && output.size == items.size, "the item tables' sizes");
  network.zero_pads = option("zero_pads", true);
  network.heads = heads, network.span = span;
  network.form = ffn_form(option("wiring", std::string()), option("activation", std::string()),
                          option("residuals", true), eps);
  new (self) Network(std::move(network));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                    __builtin_cpu_supports("popcnt");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    names.push_back("avx512");
  }
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("baseline");
  return names;
}

const nb::call_guard<nb::gil_scoped_release> unlocked;

void bind_layer_ops(nb::module_& m) {
  using Text = const std::string&;
  m.def(
      "embed",
      [](const CallArgument& call, Weights weights, Ids items, const Columns& columns, float scale, float eps,
         double rate,
         int site) { return embed_op(unpack(call), weights, items, columns, scale, eps, rate, site); },
      unlocked);
  m.def(
      "qkv",
      [](const CallArgument& call, Weights weights, Text wiring, float eps) {
        qkv_op(unpack(call), weights, wiring_of(wiring), eps);
      },
      unlocked);
  m.def(
      "attention",
      [](const CallArgument& call, Weights, Ids offsets, In key_bias, int heads, int span, double rate,
         int site) { attention_op(unpack(call), offsets, key_bias, heads, span, rate, site); },
      unlocked);
  m.def(
      "attention_out",
      [](const CallArgument& call, Weights weights, float eps, double rate, int site) {
        attention_out_op(unpack(call), weights, eps, rate, site);
      },
      unlocked);
  m.def(
      "ffn",
      [](const CallArgument& call, Weights weights, Text wiring, Text activation, bool residual, float eps,
         double inner_rate, double outer_rate, int site) {
        ffn_op(unpack(call), weights, ffn_form(wiring, activation, residual, eps), inner_rate, outer_rate,
               site);
      },
      unlocked);
  m.def(
      "layer_norm",
      [](const CallArgument& call, Weights weights, float eps) { layer_norm_op(unpack(call), weights, eps); },
      unlocked);
  m.def(
      "sampled_scores",
      [](const CallArgument& call, Weights weights, Ids ids, int count) {
        return sampled_scores_op(unpack(call), weights, ids, count);
      },
      unlocked);
}

void bind_training(nb::module_& m) {
  nb::class_<LossForm>(m, "LossForm")
      .def("__init__", [](LossForm* self, const std::string& kind, const std::string& sharing, int count,
                          bool cosine, float temperature, float factor) {
        require(count > 0, "the number of negatives");
        new (self) LossForm{choose<LossKind>(kind, {"bce", "bpr", "softmax"}),
                            sharing_of(sharing),
                            count,
                            cosine,
                            temperature,
                            factor};
      });
  m.def(
      "loss",
      [](In hidden, Weights table, int dim, Ids offsets, const LossForm& form, const TargetsArgument& targets,
         Out dhidden, const GradientArgument& out, int threads) {
        const Table scored = Parameters(table).table(dim);
        const Sequences sequences(offsets, hidden.size / dim);
        const GradientTotals totals =
            loss_op(hidden, scored, sequences, form.on(targets, sequences, scored.rows), dhidden, unpack(out),
                    threads);
        return std::pair(totals.loss, totals.rows);
      },
      unlocked);

  // Both classes keep pointers into the arrays of the lists that they are given, and so keep the lists.
  nb::class_<Network>(m, "Network")
      .def("__init__", build_network, nb::keep_alive<1, 2>())
      .def_prop_ro("dense_size", [](const Network& self) { return self.dense_size; })
      .def(
          "gradients",
          [](const Network& self, const PackedArgument& packed, const LossForm& form,
             const TargetsArgument& targets, const Rates& rates, int64_t key, bool bf16,
             const GradientArgument& out, int threads, Adam* behind) {
            const Tokens batch = unpack(packed, self);
            const SpareWork spare = [=] { return behind && behind->catch_up_some(); };
            const Objective objective = form.on(targets, batch.sequences, self.output.rows);
            const GradientTotals totals =
                step_gradients(self, batch, objective, rates, key, bf16, unpack(out), threads, spare);
            return std::pair(totals.loss, totals.rows);
          },
          nb::arg("packed"), nb::arg("form"), nb::arg("targets"), nb::arg("rates"), nb::arg("key"),
          nb::arg("bf16"), nb::arg("out"), nb::arg("threads"), nb::arg("behind").none() = nb::none(),
          unlocked)
      .def(
          "states",
          [](const Network& self, const PackedArgument& packed, const Rates& rates, int64_t key, Out out,
             int threads) { states_forward(self, unpack(packed, self), rates, key, out, threads); },
          unlocked)
      .def(
          "states_backward",
          [](const Network& self, const PackedArgument& packed, const Rates& rates, int64_t key, In upstream,
             const GradientArgument& out, int threads) {
            return states_backward(self, unpack(packed, self), rates, key, upstream, unpack(out), threads);
          },
          unlocked)
      .def(
          "last_states",
          [](const Network& self, const PackedArgument& packed, Out out, int threads) {
            last_states(self, unpack(packed, self), out, threads);
          },
          unlocked);
  nb::class_<Adam>(m, "Adam")
      .def(
          "__init__",
          [](Adam* self, const std::vector<Out>& dense, const std::vector<Out>& tables, Out dense_moments,
             Out table_moments, Array<int32_t> row_steps, const std::vector<bool>& decays, int dim,
             const std::array<double, 5>& numbers, double fade, bool lazy,
             const std::vector<MuonShape>& shapes, const std::array<double, 5>& muon, int rounds) {
            const auto [beta1, beta2, eps, weight_decay, clip] = numbers;
            new (self) Adam(dense, decays, shapes, tables, dim, dense_moments, table_moments, row_steps,
                            {beta1,
                             beta2,
                             eps,
                             weight_decay,
                             clip,
                             fade,
                             lazy,
                             {muon[0], muon[1], muon[2], muon[3], muon[4], rounds}});
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>(),
          nb::keep_alive<1, 6>())
      .def("apply", &Adam::apply, unlocked)
      .def("catch_up", &Adam::catch_up, unlocked)
      .def("settle", &Adam::settle, unlocked);
}

void bind_batches(nb::module_& m) {
  using IdsOut = Array<int32_t>;
  m.def(
      "pack",
      [](const RaggedArgument& histories, const std::tuple<int, std::string, bool, int>& form,
         bool with_targets, Index first_row,
         const std::tuple<IdsOut, IdsOut, IdsOut, IdsOut, Out, IdsOut>& out) {
        const auto& [max_len, order, attended, first_position] = form;
        const auto& [items, positions, row_ids, offsets, key_bias, targets] = out;
        const Index count = std::get<1>(histories).size;
        const PackForm how{max_len, choose<PositionOrder>(order, {"end", "start", "reversed"}), attended,
                           first_position};
        return pack(unpack(histories, count), count, how, with_targets, first_row,
                    {items, positions, row_ids, offsets, targets, key_bias});
      },
      unlocked);
  m.def(
      "negatives",
      [](Ids row_ids, Ids offsets, const std::string& sharing, int count, int32_t items, int64_t key,
         const RaggedArgument& seen, Ids pool, Index first_row, IdsOut out, int threads) {
        const Sequences sequences(offsets, row_ids.size);
        Negatives(key, count, items, unpack(seen, sequences.count), pool)
            .draw(sequences, row_ids, sharing_of(sharing), first_row, out, std::max(threads, 1));
      },
      unlocked);
}

Signals signals(const RaggedArgument& histories, const TablesArgument& tables) {
  const auto& [offsets, followers, strengths, traits, decays, recent] = tables;
  const Index count = std::get<1>(histories).size;
  return {unpack(histories, count), count, offsets, followers, strengths, traits, decays, recent};
}

Ranker ranker(In users, Weights table, int dim, const RaggedArgument& exclude, const ExtrasArgument& extras) {
  const auto& [excluded, starts, ends] = exclude;
  const auto& [bias, items, bonuses] = extras;
  const Table rows = Parameters(table).table(dim);
  return {users, rows, excluded, starts, ends, {bias, unpack(items, users.size / rows.dim), bonuses}};
}

}  // namespace

#define MODULE(name) NB_MODULE(name, m)
MODULE(SASREC_MODULE) {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  m.def("instruction_sets", instruction_sets);
  m.def("has_bf16", has_bf16);
  m.def("bf16_is_slower", bf16_is_slower);
  m.def("peak_gflops", peak_gflops, unlocked);
  bind_layer_ops(m);
  bind_training(m);
  bind_batches(m);
  m.def(
      "top_k",
      [](In users, Weights table, int dim, const RaggedArgument& exclude, const ExtrasArgument& extras,
         Index k, Array<const bool> allowed, Ids sketch, Out scores, Array<int32_t> items, int threads) {
        ranker(users, table, dim, exclude, extras).top_k(k, allowed, sketch, scores, items, threads);
      },
      unlocked);
  m.def(
      "evidence",
      [](const RaggedArgument& histories, const TablesArgument& tables, Ids candidates, Out found,
         Out context,
         int threads) { signals(histories, tables).evidence(candidates, found, context, threads); },
      unlocked);
  m.def(
      "bonuses",
      [](const RaggedArgument& histories, const TablesArgument& tables, In direct, In hidden, In out,
         Bounds room, Array<int64_t> ends, Array<int32_t> items, Out values, int threads) {
        signals(histories, tables).bonuses(direct, hidden, out, room, ends, items, values, threads);
      },
      unlocked);
  m.def(
      "followers",
      [](Ids events, Bounds places, Ids before, Ids after, Bounds bounds, Ids nearness, In scales,
         In discounts, Bounds room, Array<int32_t> lengths, Array<int32_t> followers, Out sums, int threads) {
        FollowerCounter{events, places, before, after, bounds, nearness, scales, discounts}.strongest(
            room, lengths, followers, sums, threads);
      },
      unlocked);
  m.def("sketch_size", [](Weights table, int dim) { return Sketch::size(Parameters(table).table(dim)); });
  m.def(
      "sketch",
      [](Weights table, int dim, Array<int32_t> out) { Sketch::draw(Parameters(table).table(dim), out); },
      unlocked);
  m.def(
      "rank",
      [](In users, Weights table, int dim, const RaggedArgument& exclude, const ExtrasArgument& extras,
         Ids targets, Array<int32_t> ranks, Index k, Out scores, Array<int32_t> items, int threads) {
        ranker(users, table, dim, exclude, extras).rank(targets, ranks, k, scores, items, threads);
      },
      unlocked);
}
