// The feed-forward half of a block, with its norm and residual.
#pragma once

#include "branch_end.h"
#include "functions.h"

namespace sasrec {

struct FfnLayers {
  Affine norm, up, down;
};

struct FfnForm {
  Wiring wiring;
  bool gelu, residual;
  float eps;
};

class Ffn {
  Affine up;
  FfnForm form;
  Norm norm;
  Dropout dropout;
  const uint32_t* row_ids;
  BranchEnd end;
  Matrix normed, hidden, slopes;

 public:
  Ffn(const FfnLayers& layers, FfnForm how, const Dropout& inner, const Dropout& outer,
      const uint32_t* tile_row_ids)
      : up(layers.up),
        form(how),
        norm(how.wiring == Wiring::post ? Affine{} : layers.norm, how.eps),
        dropout(inner),
        row_ids(tile_row_ids),
        end(layers.down, up.inputs, Norm(how.wiring == Wiring::post ? layers.norm : Affine{}, how.eps), outer,
            row_ids) {}

  Matrix forward(const Tile& tile, Matrix x) {
    normed = norm.forward(tile, x);
    const Matrix h = hidden = tile.matrix(up.outputs);
    linear_forward(tile, up, h, normed);
    if (form.gelu) {
      const Matrix s = slopes = tile.matrix(up.outputs);
      dropout.for_cells(tile, row_ids, up.outputs, [=](int r, int v, Floats factor) {
        const ValueAndSlope activated = gelu(h[r][v]);
        h[r][v] = activated.value * factor, s[r][v] = activated.slope * factor;
      });
    } else {
      dropout.for_cells(tile, row_ids, up.outputs,
                        [=](int r, int v, Floats factor) { h[r][v] = max(Floats{}, h[r][v]) * factor; });
    }
    return end.forward(tile, h, !form.residual ? Matrix{} : form.wiring == Wiring::paper ? normed : x);
  }

  // `flow` comes in as the output's gradient, and goes out as x's.
  void backward(const Tile& tile, float* gradient, Matrix flow) const {
    const Arena::Scope scope(tile.arena);
    const Matrix dh = end.backward(tile, gradient, flow), h = hidden, s = slopes;
    if (form.gelu) {
      tile.for_cells(up.outputs, [=](int r, int v) { dh[r][v] *= s[r][v]; });
    } else {
      // A positive value is one that both the gate and dropout let through.
      const float scale = dropout.scale;
      tile.for_cells(up.outputs, [=](int r, int v) { dh[r][v] = h[r][v] > 0 ? dh[r][v] * scale : Floats{}; });
    }
    const Matrix skipped = form.residual ? flow : Matrix{};
    if (form.wiring == Wiring::pre) {
      const Matrix dnormed = tile.matrix(up.inputs);
      linear_backward(tile, up, gradient, dnormed, dh, normed);
      norm.backward(tile, gradient, flow, dnormed, skipped);
    } else {
      linear_backward(tile, up, gradient, flow, dh, normed, skipped);
      norm.backward(tile, gradient, flow, flow);
    }
  }
};

}  // namespace sasrec
