// With one head, keys and values need no projections of their own, which spares a third of the layers'
// products.
//
// A softmax ignores what all of a query's logits share, so q . (Wk x + bk) may be (Wk^T q) . x. And
// Wo sum p (Wv x + bv) is (Wo [Wv bv]) [sum p x; sum p]. So each pair of layers becomes one, attention reads
// x itself, and the pairs' gradients follow from their products' by the chain rule, once for a step.
#pragma once

#include "network.h"
#include "parallel.h"

namespace sasrec {

class Folded {
  static constexpr int BAND = 64;  // rows in one task

  // Two square layers as one: left() times `right`.
  struct Pair {
    Affine inner, outer;  // `outer` may be absent
    bool queries;     // then left is the transpose of outer's weight, and the product keeps its bias apart
    Matrix right;     // inner's weight, with its bias as a last column
    Matrix dproduct;  // the product's gradient
    float *weight, *bias;  // the product

    Scalars left() const { return queries ? outer.scalars().transposed() : outer.scalars(); }
  };

  const int dim, threads;
  Arena& arena = Arena::of_thread();
  const Arena::Scope scope{arena};
  std::vector<Pair> pairs;

 public:
  Network network;

  static bool suits(const Network& plain, Index tokens) {
    const int dim = plain.dim();
    // The fold never reads the keys' bias, so it would hide a damaged one.
    for (const BlockLayers& block : plain.blocks) {
      const float* const bias = block.qkv.bias + dim;
      if (!std::all_of(bias, bias + dim, [](float x) { return std::isfinite(x); })) return false;
    }
    // Its products cost what it saves on `dim` tokens, and its copies and threads' meetings some more.
    return plain.heads == 1 && !plain.blocks.empty() && tokens >= 3 * Index(dim);
  }

  Folded(const Network& plain, int thread_count) : dim(plain.dim()), threads(thread_count), network(plain) {
    for (BlockLayers& block : network.blocks) {
      const Affine q = block.qkv.rows(0, dim), k = block.qkv.rows(dim, dim), v = block.qkv.rows(2 * dim, dim);
      block.qkv = q;
      block.qkv.weight = add_pair(q, k, true), block.qkv.bias = pairs.back().bias;
      block.out.weight = add_pair(v, block.out, false);
      // The values' bias adds a column, so this layer's gradient gathers where both Wk's and Wv's will go.
      block.out.outputs = dim, block.out.inputs = dim + 1, block.out.weight_gradient = k.weight_gradient;
    }
    for_bands([&](const Pair& pair, int first, int rows) {
      const Matrix product =
          pair.outer ? multiply(pair.left().from(first, 0), pair.right, rows) : pair.right.from(first);
      if (pair.queries) return split(product, rows, pair.weight + Index(first) * dim, pair.bias + first);
      for (int r = 0; r < rows; ++r)
        std::copy_n(product.floats(r), dim + 1, pair.weight + Index(first + r) * (dim + 1));
    });
  }

  // Turns the flat gradient of `network` into the plain one's. The keys' bias has none.
  void unfold(float* gradient) {
    for (size_t b = 0; b < network.blocks.size(); ++b) {
      const Affine &q = network.blocks[b].qkv, &out = network.blocks[b].out;
      pairs[2 * b].dproduct = join(gradient + q.weight_gradient, dim, gradient + q.bias_gradient, 1);
      const float* const joined = gradient + out.weight_gradient;
      pairs[2 * b + 1].dproduct = join(joined, dim + 1, joined + dim, dim + 1);
    }
    for_bands([&](const Pair& pair, int first, int rows) {
      const Matrix dright = pair.outer
                                ? multiply(pair.left().transposed().from(first, 0), pair.dproduct, rows)
                                : pair.dproduct.from(first);
      const Affine inner = pair.inner.rows(first, rows);
      split(dright, rows, gradient + inner.weight_gradient, gradient + inner.bias_gradient);
      if (!pair.outer) return;
      float* const douter = gradient + pair.outer.rows(first, rows).weight_gradient;
      const Matrix a = pair.queries ? pair.right : pair.dproduct,
                   b = pair.queries ? pair.dproduct : pair.right;
      std::fill_n(douter, Index(rows) * dim, 0.f);
      add_dots_with<Fp32Math>({douter, dim}, a.from(first), rows, b, dim, vectors());
    });
  }

 private:
  int vectors() const { return vectors_for(dim + 1); }

  const float* add_pair(const Affine& inner, const Affine& outer, bool queries) {
    float* const weight = arena.take<float>(Index(dim) * (dim + 1));
    const Matrix right = join(inner.weight, dim, inner.bias, 1);
    pairs.push_back({inner, outer, queries, right, {}, weight, weight + Index(dim) * dim});
    return weight;
  }

  template <class Body>
  void for_bands(Body body) const {
    const Index bands = divide_up(dim, BAND);
    parallel_for(Index(pairs.size()) * bands, threads, [&](Index task) {
      const int first = int(task % bands) * BAND;
      body(pairs[task / bands], first, std::min(BAND, dim - first));
    });
  }

  Matrix multiply(Scalars left, Matrix right, int rows) const {
    const Matrix out = Matrix::take(Arena::of_thread(), rows, vectors());
    multiply_with<Fp32Math>(out, left, right, {rows, dim, vectors()}, {});
    return out;
  }

  // [weight bias], padded with zeros.
  Matrix join(const float* weight, Index weight_stride, const float* bias, Index bias_stride) const {
    const Matrix joined = Matrix::take(arena, dim, odd_stride(vectors()));
    for (int r = 0; r < dim; ++r) {
      joined[r][vectors() - 1] = Floats{};
      for_vectors(dim, [&](Index f, int count) {
        joined[r][f / LANES] = load_first(weight + r * weight_stride + f, count);
      });
      joined.floats(r)[dim] = bias[r * bias_stride];
    }
    return joined;
  }

  void split(Matrix joined, int rows, float* weight, float* bias) const {
    for (int r = 0; r < rows; ++r) {
      std::copy_n(joined.floats(r), dim, weight + Index(r) * dim);
      bias[r] = joined.floats(r)[dim];
    }
  }
};

}  // namespace sasrec
