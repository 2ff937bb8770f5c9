// A tile: some whole sequences, laid end to end across the lanes of [feature][token] matrices.
//
// Lanes past the last token are computed like any other. They start as zeros and stay finite, and their
// gradients are zero, so no stage has to mask them.
#pragma once

#include "bf16.h"

namespace sasrec {

inline bool has_bf16() {
#if defined(SASREC_BF16)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Intel's chips have the instruction, but multiply more slowly with it than without.
inline bool bf16_is_slower() {
#if defined(SASREC_BF16)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Why a stage's forward pass runs: for its output alone, for both its output and backward, or only to
// rebuild what backward needs.
enum class Purpose { inference, training, replay };

struct Tile {
  Arena& arena;
  Purpose purpose;
  bool bf16 = false;
  int tokens = 0, vectors = 0, sequences = 0;
  const int* sequence_ids = nullptr;  // each sequence's index in the batch
  const int* offsets = nullptr;       // [sequences + 1], into the tile
  const int* sources = nullptr;       // each token's index in the batch

  // The sequences `ids` of a batch with these offsets.
  Tile(Arena& scratch, Purpose why, const int32_t* batch_offsets, const int* ids, int count)
      : arena(scratch), purpose(why), sequences(count), sequence_ids(ids) {
    int* const bounds = arena.zeros<int>(count + 1);
    for (int s = 0; s < count; ++s)
      bounds[s + 1] = bounds[s] + batch_offsets[ids[s] + 1] - batch_offsets[ids[s]];
    tokens = bounds[count];
    vectors = vectors_for(tokens);
    int* const origins = arena.take<int>(tokens);
    for (int s = 0; s < count; ++s) {
      for (int t = bounds[s]; t < bounds[s + 1]; ++t) origins[t] = batch_offsets[ids[s]] + t - bounds[s];
    }
    offsets = bounds;
    sources = origins;
  }

  // One token for each of `ids`, which are then also their indices in the batch.
  Tile(Arena& scratch, Purpose why, const int* ids, int count)
      : arena(scratch), purpose(why), tokens(count), vectors(vectors_for(count)), sources(ids) {}

  Matrix matrix(Index rows) const { return Matrix::take(arena, rows, odd_stride(vectors)); }
  Matrix zeros(Index rows) const { return Matrix::zeros(arena, rows, odd_stride(vectors)); }

  // This tile's entries of an array with one for each token of the batch, then at least a vector of zeros.
  template <class T>
  T* gather(const T* values) const {
    if (!values) return nullptr;
    T* const own = arena.zeros<T>((vectors + 1) * LANES);
    for (int t = 0; t < tokens; ++t) own[t] = values[sources[t]];
    return own;
  }

  // Calls body(Fp32Math) or body(Bf16Math).
  template <class Body>
  auto with_math(Body body) const {
#if defined(SASREC_BF16)
    if (bf16) return body(Bf16Math{});
#endif
    return body(Fp32Math{});
  }

  // out[r] = start + the sum over k of a(r, k) b[k]. One of a's strides is 1.
  void multiply(Matrix out, Scalars a, Matrix b, Extent size, Start start = {}) const {
#if defined(SASREC_BF16)
    if (bf16) return multiply_bf16(arena, out, a, b, size, start);
#endif
    multiply_with<Fp32Math>(out, a, b, size, start);
  }

  // out[r * columns + c] += a[r] . b[c], over all tokens.
  void add_dots(float* out, Matrix a, int rows, Matrix b, int columns) const {
    with_math([&](auto math) { add_row_products<decltype(math)>(arena, out, a, rows, b, columns, tokens); });
  }

  template <class Body>
  ALWAYS_INLINE void for_cells(int rows, Body body) const {
    const int width = vectors;
    for (int row = 0; row < rows; ++row) {
      for (int v = 0; v < width; ++v) body(row, v);
    }
  }

  // Fills `out` from token-major data: read(token, first feature, count) gives a vector.
  template <class Read>
  void from_tokens(Matrix out, int features, Read read) const {
    for_vectors(tokens, [&](Index token, int present) {
      for_vectors(features, [&](Index feature, int count) __attribute__((always_inline)) {
        Floats block[LANES];
        UNROLL for (int i = 0; i < LANES; ++i) block[i] =
            i < present ? read(token + i, feature, count) : Floats{};
        transpose(block);
        const Matrix target = out.from(feature, token / LANES);
        UNROLL for (int i = 0; i < LANES; ++i) {
          if (i < count) target[i][0] = block[i];
        }
      });
    });
  }

  // The reverse: write(token, first feature, count, vector). Lanes past `count` are zero.
  template <class Write>
  void to_tokens(Matrix in, int features, Write write) const {
    for_vectors(tokens, [&](Index token, int present) {
      for_vectors(features, [&](Index feature, int count) __attribute__((always_inline)) {
        Floats block[LANES];
        const Matrix source = in.from(feature, token / LANES);
        UNROLL for (int i = 0; i < LANES; ++i) block[i] = i < count ? source[i][0] : Floats{};
        transpose(block);
        UNROLL for (int i = 0; i < LANES; ++i) {
          if (i < present) write(token + i, feature, count, block[i]);
        }
      });
    });
  }

  // [token][feature], with rows of zeros up to a whole vector of tokens.
  Matrix by_token(Matrix in, int features) const {
    const Matrix out = Matrix::take(arena, vectors * LANES, vectors_for(features));
    to_tokens(in, features, [=](Index t, Index f, int, Floats x) { out[t][f / LANES] = x; });
    std::fill(out[tokens], out[vectors * LANES], Floats{});
    return out;
  }

  // Where a token's feature lies in one of the batch's arrays. Blocks are walked by columns, which the
  // processor does not foresee, so this also asks for the same place a few blocks on.
  template <class T>
  struct Places {
    T* batch;
    const int* sources;
    Index features, last;

    Places(const Tile& tile, T* array, int width)
        : batch(array), sources(tile.sources), features(width), last(tile.tokens - 1) {}

    ALWAYS_INLINE T* operator()(Index token, Index feature) const {
      prefetch(batch + sources[std::min(token + 32, last)] * features + feature);
      return batch + sources[token] * features + feature;
    }
  };

  // From and to the batch's own [T, features] arrays.
  void read_into(Matrix out, const float* batch, int features) const {
    from_tokens(out, features, [at = Places(*this, batch, features)](Index t, Index f, int count) {
      return load_first(at(t, f), count);
    });
  }

  Matrix read(const float* batch, int features) const {
    const Matrix out = matrix(features);
    read_into(out, batch, features);
    return out;
  }

  void write(float* batch, Matrix in, int features) const {
    to_tokens(in, features, [at = Places(*this, batch, features)](Index t, Index f, int count, Floats x) {
      store_first(at(t, f), x, count);
    });
  }
};

// out[r] += the sum of the lanes of partial(r).
template <class Partial>
void add_lane_sums(float* out, int rows, Partial partial) {
  for_vectors(rows, [&](Index first, int count) {
    Floats sums[LANES] = {};
    for (int i = 0; i < count; ++i) sums[i] = partial(first + i);
    store_first(out + first, load_first(out + first, count) + sum_each(sums), count);
  });
}

}  // namespace sasrec
