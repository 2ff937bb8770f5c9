// How both halves of a block end: norm(residual + dropout(projection(x))), each part optional.
// On its own it is the attention_out op.
#pragma once

#include "linear.h"

namespace sasrec {

class BranchEnd {
  Affine projection;
  int dim;
  Norm norm;
  Dropout dropout;
  const uint32_t* row_ids;
  Matrix x;

 public:
  BranchEnd(const Affine& layer, int width, const Norm& after, const Dropout& drop,
            const uint32_t* tile_row_ids)
      : projection(layer), dim(width), norm(after), dropout(drop), row_ids(tile_row_ids) {}

  Matrix forward(const Tile& tile, Matrix input, Matrix residual) {
    x = input;
    if (tile.purpose == Purpose::replay && !norm) return {};
    const Matrix y = tile.matrix(dim);
    if (projection) linear_forward(tile, projection, y, x, dropout ? Matrix{} : residual);
    if (dropout || !projection) dropout.apply(tile, row_ids, dim, y, projection ? y : x, residual);
    return norm.forward(tile, y);
  }

  // `flow` comes in as the output's gradient, and goes out as the residual's. Gives x's, in new scratch.
  Matrix backward(const Tile& tile, float* gradient, Matrix flow) const {
    norm.backward(tile, gradient, flow, flow);
    const Matrix dx = tile.matrix(projection ? projection.inputs : dim);
    const Arena::Scope scope(tile.arena);
    Matrix dprojected = flow;
    if (dropout || !projection) {
      dprojected = projection ? tile.matrix(dim) : dx;
      dropout.apply(tile, row_ids, dim, dprojected, flow);
    }
    if (projection) linear_backward(tile, projection, gradient, dx, dprojected, x);
    return dx;
  }
};

}  // namespace sasrec
