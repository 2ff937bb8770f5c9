// The first stage of a block: its norm, and the three projections.
#pragma once

#include "linear.h"

namespace sasrec {

class Qkv {
  Affine layer;
  Wiring wiring;
  Norm norm;
  Matrix x;

 public:
  Matrix queried, keyed,
      residual;  // what queries come from, what keys and values do, and what skips attention

  Qkv(const Affine& norm_layer, const Affine& projections, Wiring how, float eps)
      : layer(projections), wiring(how), norm(how == Wiring::post ? Affine{} : norm_layer, eps) {}

  void select_inputs(const Tile& tile, Matrix input) {
    x = input;
    queried = norm.forward(tile, x);
    keyed = wiring == Wiring::paper ? x : queried;
    residual = wiring == Wiring::paper ? queried : x;
  }

  // Whether `keyed` is the keys and the values as it is. fold.h leaves only the queries' square layer.
  bool folded() const { return layer.outputs == layer.inputs; }

  // q, k and v, stacked; if folded, q alone.
  Matrix forward(const Tile& tile, Matrix input) {
    select_inputs(tile, input);
    if (tile.purpose == Purpose::replay) return {};
    const int dim = layer.inputs;
    const Matrix qkv = tile.matrix(layer.outputs);
    linear_forward(tile, layer.rows(0, dim), qkv, queried);
    if (!folded()) linear_forward(tile, layer.rows(dim, 2 * dim), qkv.from(dim), keyed);
    return qkv;
  }

  // `flow` comes in as the residual's gradient, and goes out as x's. If folded, `dqkv` is q's, then keyed's.
  void backward(const Tile& tile, float* gradient, Matrix flow, Matrix dqkv) const {
    const int dim = layer.inputs;
    const Matrix dkeyed = folded() ? dqkv.from(dim) : Matrix{};
    if (wiring == Wiring::paper) {
      linear_backward(tile, layer.rows(0, dim), gradient, flow, dqkv, queried, flow);
      norm.backward(tile, gradient, flow, flow, dkeyed);
      if (!dkeyed) linear_backward(tile, layer.rows(dim, 2 * dim), gradient, flow, dqkv.from(dim), x, flow);
    } else if (wiring == Wiring::pre) {
      const Arena::Scope scope(tile.arena);
      const Matrix dnormed = tile.matrix(dim);
      linear_backward(tile, layer, gradient, dnormed, dqkv, queried, dkeyed);
      norm.backward(tile, gradient, flow, dnormed, flow);
    } else {
      if (dkeyed) tile.for_cells(dim, [=](int f, int v) { flow[f][v] += dkeyed[f][v]; });
      linear_backward(tile, layer, gradient, flow, dqkv, x, flow);
    }
  }
};

}  // namespace sasrec
