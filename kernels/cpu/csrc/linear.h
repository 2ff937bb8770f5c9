// Linear layers and layer norm: the two things with parameters that every stage is made of.
#pragma once

#include "random.h"

namespace sasrec {

// A linear layer's parameters, shaped as nn.Linear's, or a norm's, with one input.
struct Affine {
  const float *weight = nullptr, *bias = nullptr;
  int outputs = 0, inputs = 0;
  Index weight_gradient = 0, bias_gradient = 0;  // offsets into the flat gradient

  explicit operator bool() const { return weight; }
  Scalars scalars() const { return {weight, inputs, 1}; }

  Affine rows(int first, int count) const {
    const Index skipped = Index(first) * inputs;
    return {weight + skipped, bias + first, count, inputs, weight_gradient + skipped, bias_gradient + first};
  }
};

inline void linear_forward(const Tile& tile, const Affine& layer, Matrix y, Matrix x, Matrix addend = {}) {
  tile.multiply(y, layer.scalars(), x, {layer.outputs, layer.inputs, tile.vectors}, {layer.bias, addend});
}

// dx = addend + the gradient that reaches x. The parameters' gradients are added to `gradient`.
inline void linear_backward(const Tile& tile, const Affine& layer, float* gradient, Matrix dx, Matrix dy,
                            Matrix x, Matrix addend = {}) {
  add_lane_sums(gradient + layer.bias_gradient, layer.bias ? layer.outputs : 0, [&](Index row) {
    Floats sum = {};
    for (int v = 0; v < tile.vectors; ++v) sum += dy[row][v];
    return sum;
  });
  tile.add_dots(gradient + layer.weight_gradient, dy, layer.outputs, x, layer.inputs);
  tile.multiply(dx, layer.scalars().transposed(), dy, {layer.inputs, layer.outputs, tile.vectors},
                {nullptr, addend});
}

// Without parameters, it passes everything through.
class Norm {
  Affine layer;
  float eps;
  Matrix x;
  Floats *means = nullptr, *scales = nullptr;

  // Sums run over this many features before they join their total, which keeps wide rows accurate.
  static constexpr int RUN = 16;

  template <int WIDTH, class Term>
  ALWAYS_INLINE void average(Floats (&totals)[WIDTH], Term term) const {
    UNROLL for (Floats& total : totals) total = Floats{};
    for (int first = 0; first < layer.outputs; first += RUN) {
      Floats sums[WIDTH] = {};
      for (int f = first; f < std::min(first + RUN, layer.outputs); ++f) {
        UNROLL for (int v = 0; v < WIDTH; ++v) sums[v] += term(f, v);
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) totals[v] += sums[v];
    }
    UNROLL for (Floats& total : totals) total /= float(layer.outputs);
  }

 public:
  Norm(const Affine& parameters, float epsilon) : layer(parameters), eps(epsilon) {}
  explicit operator bool() const { return bool(layer); }

  Matrix forward(const Tile& tile, Matrix input) {
    if (!layer) return input;
    x = input;
    means = tile.arena.take<Floats>(tile.vectors);
    scales = tile.arena.take<Floats>(tile.vectors);
    const Matrix y = tile.matrix(layer.outputs);
    for_strips(tile.vectors, [&](int first, auto width) {
      constexpr int WIDTH = decltype(width)::value;
      const Matrix in = input.from(0, first), out = y.from(0, first);
      Floats mean[WIDTH], scale[WIDTH];
      average(mean, [&](int f, int v) { return in[f][v]; });
      average(scale, [&](int f, int v) { return (in[f][v] - mean[v]) * (in[f][v] - mean[v]); });
      UNROLL for (int v = 0; v < WIDTH; ++v) {
        means[first + v] = mean[v];
        scales[first + v] = scale[v] = 1 / sqrt(scale[v] + eps);
      }
      for (int f = 0; f < layer.outputs; ++f) {
        const float weight = layer.weight[f], bias = layer.bias[f];
        UNROLL for (int v = 0; v < WIDTH; ++v) out[f][v] = (in[f][v] - mean[v]) * scale[v] * weight + bias;
      }
    });
    return y;
  }

  // dx = addend + the gradient that reaches x. dx may be dy or the addend. Without parameters it must be dy.
  void backward(const Tile& tile, float* gradient, Matrix dx, Matrix dy, Matrix addend = {}) const {
    if (!layer) return;
    const Arena::Scope scope(tile.arena);
    const int features = layer.outputs;
    Floats* const weight_sums = tile.arena.zeros<Floats>(features);
    Floats* const bias_sums = tile.arena.zeros<Floats>(features);
    for_strips(tile.vectors, [&](int first, auto width) {
      constexpr int WIDTH = decltype(width)::value;
      const Matrix in = x.from(0, first), upstream = dy.from(0, first), out = dx.from(0, first);
      Floats mean[WIDTH], scale[WIDTH], shift[WIDTH] = {}, stretch[WIDTH] = {};
      UNROLL for (int v = 0; v < WIDTH; ++v) mean[v] = means[first + v], scale[v] = scales[first + v];
      for (int f = 0; f < features; ++f) {
        const float weight = layer.weight[f];
        Floats weight_sum = weight_sums[f], bias_sum = bias_sums[f];
        UNROLL for (int v = 0; v < WIDTH; ++v) {
          const Floats g = upstream[f][v], along = g * ((in[f][v] - mean[v]) * scale[v]);
          bias_sum += g, weight_sum += along;
          shift[v] += g * weight, stretch[v] += along * weight;
        }
        weight_sums[f] = weight_sum, bias_sums[f] = bias_sum;
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) shift[v] /= float(features),
          stretch[v] *= scale[v] / float(features);
      for (int f = 0; f < features; ++f) {
        const float weight = layer.weight[f];
        UNROLL for (int v = 0; v < WIDTH; ++v) {
          // One feature is its own mean, so nothing gets through; `scale` would blow rounding up instead.
          const Floats centred = features > 1 ? upstream[f][v] * weight - shift[v] : Floats{};
          const Floats own = (centred - (in[f][v] - mean[v]) * stretch[v]) * scale[v];
          out[f][v] = addend ? own + addend[f][first + v] : own;
        }
      }
    });
    add_lane_sums(gradient + layer.weight_gradient, features, [&](Index f) { return weight_sums[f]; });
    add_lane_sums(gradient + layer.bias_gradient, features, [&](Index f) { return bias_sums[f]; });
  }
};

enum class Wiring { paper, pre, post };

}  // namespace sasrec
