// Takes a tile through every stage and back while it is in cache. Calls, no arithmetic.
#pragma once

#include "attention.h"
#include "embed.h"
#include "ffn.h"
#include "last_query.h"
#include "qkv.h"

namespace sasrec {

struct BlockLayers {
  Affine attention_norm, qkv, out;
  FfnLayers ffn;
};

// Dropout rates: embedding, then attention probabilities, attention output, and the feed-forward's two.
using Rates = std::array<double, 1 + SITES_A_BLOCK>;

struct Network {
  Embeddings embeddings;
  std::vector<BlockLayers> blocks;
  Affine final_norm;
  float final_eps;
  Table output;
  bool tied, zero_pads;
  int heads, span;
  FfnForm form;
  Index dense_size;

  int dim() const { return output.dim; }

  // Multiplications for a pair over those for a token, times 1.5 for attention's work outside its products.
  double pair_cost() const { return blocks.empty() ? 0 : 1.5 / (2 * dim() + blocks[0].ffn.up.outputs); }
};

// A packed batch, checked against a network.
struct Tokens {
  Sequences sequences;
  const int32_t* items;
  std::vector<Ids> columns;
  const uint32_t* row_ids;
  const float* key_bias;

  Tokens(const Embeddings& tables, Ids item_ids, std::vector<Ids> column_ids, Ids rows, Ids offsets, In bias)
      : sequences(offsets, item_ids.size),
        items(check_ids(item_ids.data, item_ids.size, tables.items.rows, "an item is out of range")),
        columns(std::move(column_ids)),
        row_ids(as_words(rows.optional(item_ids.size, "row ids"))),
        key_bias(bias.optional(item_ids.size, "key bias")) {
    require(columns.size() == tables.columns.size(), "a column for each table");
    for (size_t c = 0; c < columns.size(); ++c) {
      const Table& table = tables.columns[c].table;
      const int32_t* const ids = columns[c].exactly(item_ids.size, "a column's size");
      if (table.data) check_ids(ids, item_ids.size, table.rows, "a position or a column is out of range");
    }
  }
};

class Pass {
  struct Block {
    Qkv qkv;
    Attention attention;
    BranchEnd attention_out;
    Ffn ffn;
  };

  const Network& network;
  const Tile& tile;
  const int32_t* items;
  const uint32_t* row_ids;
  const float* key_bias;
  Embed embed;
  Block* blocks;
  Norm final_norm;

 public:
  Pass(const Network& net, const Tile& owner, const Tokens& batch, const Rates& rates, int64_t key)
      : network(net),
        tile(owner),
        items(tile.gather(batch.items)),
        row_ids(tile.gather(batch.row_ids)),
        key_bias(tile.gather(batch.key_bias)),
        embed(tile, net.embeddings, Dropout(rates[0], key, EMBEDDING_SITE), items, batch.columns, row_ids),
        blocks(tile.arena.take<Block>(net.blocks.size())),
        final_norm(net.final_norm, net.final_eps) {
    const FfnForm form = net.form;
    for (int b = 0; b < depth(); ++b) {
      const BlockLayers& layers = net.blocks[b];
      const auto dropout = [&](int site) {
        return Dropout(rates[1 + site], key, FIRST_BLOCK_SITE + SITES_A_BLOCK * b + site);
      };
      const Norm after(form.wiring == Wiring::post ? layers.attention_norm : Affine{}, form.eps);
      new (blocks + b) Block{
          Qkv(layers.attention_norm, layers.qkv, form.wiring, form.eps),
          Attention(net.heads, net.dim() / net.heads, net.span, dropout(0), row_ids, key_bias),
          BranchEnd(layers.out, net.dim(), after, dropout(1), row_ids),
          Ffn(layers.ffn, form, dropout(2), dropout(3), row_ids),
      };
    }
  }

  Matrix forward() { return final_norm.forward(tile, first_blocks(depth())); }

  // Overwrites `flow`, the gradient of forward's result.
  void backward(Slot& slot, Matrix flow) const {
    final_norm.backward(tile, slot.dense, flow, flow);
    for (int b = depth() - 1; b >= 0; --b) {
      const Arena::Scope scope(tile.arena);
      const Block& block = blocks[b];
      block.ffn.backward(tile, slot.dense, zero_pads(tile, items, flow));
      const Matrix dqkv =
          block.attention.backward(tile, block.attention_out.backward(tile, slot.dense, flow));
      if (!network.form.residual) tile.for_cells(network.dim(), [=](int f, int v) { flow[f][v] = Floats{}; });
      block.qkv.backward(tile, slot.dense, flow, dqkv);
    }
    embed.backward(tile, slot, zero_pads(tile, items, flow));
  }

  // Writes each sequence's last state to its row of `out`. The last block runs for those tokens only.
  void write_last(float* out) {
    const Tile last(tile.arena, Purpose::inference, tile.sequence_ids, tile.sequences);
    Matrix x = first_blocks(std::max(0, depth() - 1));
    if (depth()) {
      Block& block = blocks[depth() - 1];
      block.qkv.select_inputs(tile, x);
      const Matrix queried = last_columns(last, block.qkv.queried);
      x = attend_last(tile, last, network.blocks.back().qkv, network.heads, network.span, queried,
                      block.qkv.keyed, key_bias);
      x = finish_block(last, block, x, last_columns(last, block.qkv.residual));
    } else {
      x = last_columns(last, x);
    }
    int32_t* const last_items = tile.arena.zeros<int32_t>(last.vectors * LANES);
    for (int s = 0; s < tile.sequences; ++s) last_items[s] = items[tile.offsets[s + 1] - 1];
    last.write(out, final_norm.forward(last, zero_pads(last, last_items, x)), network.dim());
  }

 private:
  int depth() const { return int(network.blocks.size()); }

  Matrix first_blocks(int count) {
    Matrix x = zero_pads(tile, items, embed.forward(tile));
    for (int b = 0; b < count; ++b) {
      Block& block = blocks[b];
      const Matrix projected = block.qkv.forward(tile, x);
      const Matrix attended =
          block.attention.forward(tile, projected, block.qkv.folded() ? block.qkv.keyed : Matrix{});
      x = zero_pads(tile, items, finish_block(tile, block, attended, block.qkv.residual));
    }
    return x;
  }

  Matrix finish_block(const Tile& on, Block& block, Matrix attended, Matrix residual) const {
    return block.ffn.forward(
        on, block.attention_out.forward(on, attended, network.form.residual ? residual : Matrix{}));
  }

  Matrix zero_pads(const Tile& on, const int32_t* ids, Matrix x) const {
    if (!network.zero_pads) return x;
    on.for_cells(network.dim(),
                 [=](int f, int v) { x[f][v] = load(as_words(ids) + v * LANES) != 0 ? x[f][v] : Floats{}; });
    return x;
  }

  Matrix last_columns(const Tile& last, Matrix x) const {
    const Matrix picked = last.zeros(network.dim());
    for (int f = 0; f < network.dim(); ++f) {
      for (int s = 0; s < tile.sequences; ++s) picked.floats(f)[s] = x.floats(f)[tile.offsets[s + 1] - 1];
    }
    return picked;
  }
};

}  // namespace sasrec
