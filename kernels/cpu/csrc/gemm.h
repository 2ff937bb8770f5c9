// The two matrix products. Activations keep tokens in lanes, so a weight is only ever broadcast: it needs no
// repacking or padding, and any width runs at full speed.
#pragma once

#include <array>

#include "memory.h"

namespace sasrec {

// A product's output. Its rows are whole vectors too, but may start anywhere.
struct Rows {
  float* data = nullptr;
  Index stride = 0;  // in numbers

  Rows() = default;
  Rows(float* first, Index numbers) : data(first), stride(numbers) {}
  Rows(Matrix m) : data(m.floats(0)), stride(m.stride * LANES) {}

  explicit operator bool() const { return data; }
  float* at(Index row, Index vector) const { return data + row * stride + vector * LANES; }
  Rows from(Index row, Index vector) const { return {at(row, vector), stride}; }
};

// What a product is added to: a number for each row, a matrix (which may be the output), both or neither.
struct Start {
  const float* bias = nullptr;
  Rows addend = {};
};

struct Extent {
  int rows, depth, vectors;
};

// How one step of a product is taken. Bf16Math, in bf16.h, is the other kind: its step covers two numbers.
struct Fp32Math {
  static constexpr int STEP = 1;

  static ALWAYS_INLINE Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }

  // One vector of an operand, from parts(0), ..., parts(STEP - 1): adjacent rows where a product sums over
  // rows, and adjacent vectors of one row where it sums along that.
  template <class Parts>
  static ALWAYS_INLINE Floats join_rows(Parts parts) {
    return parts(0);
  }
  template <class Parts>
  static ALWAYS_INLINE Floats join_vectors(Parts parts) {
    return parts(0);
  }

  // A whole operand whose rows are summed along.
  static Matrix along_rows(Arena&, Matrix x, int, int) { return x; }
};

// Register blocking: the rows that go with a block 1, 2, ... vectors wide.
constexpr int BLOCK_VECTORS = REGISTERS == 32 ? 4 : 3;
constexpr int MOST_BLOCK_ROWS = 10;
constexpr int block_rows(int vectors) {
  constexpr int wide[] = {10, 10, 8, 6}, narrow[] = {10, 6, 4, 0};
  return (REGISTERS == 32 ? wide : narrow)[vectors - 1];
}
constexpr int DOT_ROWS = REGISTERS == 32 ? 6 : 3, DOT_COLUMNS = 4;

// Calls body(first, count) on the fewest nearly equal pieces of 0..n that are no larger than `most`.
template <class Body>
ALWAYS_INLINE void for_even_pieces(int n, int most, Body body) {
  if (n <= most) return n > 0 ? body(0, n) : void();
  const int pieces = (n + most - 1) / most, size = n / pieces, larger = n % pieces;
  for (int piece = 0, first = 0; piece < pieces; ++piece) {
    body(first, size + (piece < larger));
    first += size + (piece < larger);
  }
}

struct Product {
  Rows out;
  Scalars a;
  Matrix b;
  Start start;
  int depth;
};

// Calls body(r, row r). The compiler is kept from knowing the addresses, or it works all of them out first
// and spills them.
template <int ROWS, class Body>
ALWAYS_INLINE void for_rows(Rows rows, Body body) {
  UNROLL for (int r = 0; r < ROWS; ++r, rows.data += rows.stride) {
    asm volatile("" : "+r"(rows.data));
    body(r, rows.data);
  }
}

template <int ROWS>
ALWAYS_INLINE void write_rows(Rows rows, const Floats* vectors) {
  for_rows<ROWS>(rows, [&](int r, float* at) __attribute__((always_inline)) { store(at, vectors[r]); });
}

template <class Math, int ROWS, int VECTORS>
void multiply_block(const Product& product, int row, int vector) {
  Floats sums[ROWS][VECTORS];
  const float* const bias = product.start.bias;
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const Floats first = bias ? splat(bias[row + r]) : Floats{};
    UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = first;
  }
  const Rows out = product.out.from(row, vector);
  for_rows<ROWS>(out, [](int, const float* at) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < VECTORS; v += 16 / LANES) __builtin_prefetch(at + v * LANES, 1);
  });
  const Index a_row = product.a.row_stride, a_step = product.a.column_stride, b_step = product.b.stride;
  const float* a = product.a.data + row * a_row;
  const Floats* b = product.b.data + vector;
  for (int k = product.depth; k > 0; --k, a += a_step, b += b_step) {
    Floats lanes[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) lanes[v] = b[v];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const Floats scalar = splat(a[r * a_row]);
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = Math::add_product(sums[r][v], scalar, lanes[v]);
    }
  }
  // Added last: a large running total would round away the small terms.
  if (product.start.addend) {
    const Rows addend = product.start.addend.from(row, vector);
    for_rows<ROWS>(addend, [&](int r, const float* at) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] += load(at + v * LANES);
    });
  }
  for_rows<ROWS>(out, [&](int r, float* at) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < VECTORS; ++v) store(at + v * LANES, sums[r][v]);
  });
}

template <class Math, int... I>
constexpr auto multiply_blocks(std::integer_sequence<int, I...>) {
  constexpr int N = MOST_BLOCK_ROWS;
  return std::array{&multiply_block<Math, std::min(I % N + 1, block_rows(I / N + 1)), I / N + 1>...};
}

template <class Math>
void multiply_with(Rows out, Scalars a, Matrix b, Extent size, Start start) {
  static constexpr auto blocks =
      multiply_blocks<Math>(std::make_integer_sequence<int, BLOCK_VECTORS * MOST_BLOCK_ROWS>{});
  // Keeps a strip of b in the first-level cache, and each chain of roundings short.
  constexpr int DEEPEST = 128;
  for_even_pieces(size.depth, DEEPEST, [&](int k, int depth) {
    // Outermost, so that this part of a wide layer's weights stays in the second-level cache for every strip.
    const Product product{out, a.from(0, k), b.from(k), k ? Start{nullptr, out} : start, depth};
    for_even_pieces(size.vectors, BLOCK_VECTORS, [&](int vector, int vectors) {
      for_even_pieces(size.rows, block_rows(vectors), [&](int row, int rows) {
        blocks[(vectors - 1) * MOST_BLOCK_ROWS + rows - 1](product, row, vector);
      });
    });
  });
}

template <class Math, int ROWS, int COLUMNS>
void dot_block(float* out, Index out_stride, Matrix a, Matrix b, int vectors) {
  Floats sums[ROWS][4] = {};
  for (int v = 0; v < vectors; ++v) {
    Floats rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) rows[r] = a[r][v];
    UNROLL for (int c = 0; c < COLUMNS; ++c) {
      const Floats column = b[c][v];
      UNROLL for (int r = 0; r < ROWS; ++r) sums[r][c] = Math::add_product(sums[r][c], rows[r], column);
    }
  }
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  constexpr int GROUPS = LANES / 4;
  UNROLL for (int first = 0; first < ROWS; first += GROUPS) {
    Floats groups[GROUPS];
    UNROLL for (int g = 0; g < GROUPS; ++g) groups[g] =
        sum_elements<1, 4>(sums[std::min(first + g, ROWS - 1)]);
    const Floats totals = sum_elements<4, GROUPS>(groups);
    UNROLL for (int g = 0; g < GROUPS; ++g) {
      if (first + g >= ROWS) break;
      float* const target = out + (first + g) * out_stride;
      const Four four = reinterpret_cast<const Four*>(&totals)[g];
      if constexpr (COLUMNS == 4) {
        *reinterpret_cast<Four*>(target) += four;
      } else {
        UNROLL for (int c = 0; c < COLUMNS; ++c) target[c] += four[c];
      }
    }
  }
}

template <class Math, int... I>
constexpr auto dot_blocks(std::integer_sequence<int, I...>) {
  return std::array{&dot_block<Math, I / DOT_COLUMNS + 1, I % DOT_COLUMNS + 1>...};
}

template <class Math>
void add_dots_with(Rows out, Matrix a, int rows, Matrix b, int columns, int vectors) {
  static constexpr auto blocks = dot_blocks<Math>(std::make_integer_sequence<int, DOT_ROWS * DOT_COLUMNS>{});
  constexpr int LONGEST = 512 / LANES;
  for_even_pieces(vectors, LONGEST, [&](int vector, int length) {
    // As many of b's rows at a time as stay in the first-level cache while all of a goes by.
    const int band = std::max(1, 7168 / LANES / length / DOT_COLUMNS) * DOT_COLUMNS;
    for (int first = 0; first < columns; first += band) {
      for_even_pieces(rows, DOT_ROWS, [&](int row, int height) {
        for (int column = first; column < std::min(columns, first + band); column += DOT_COLUMNS) {
          const int width = std::min(DOT_COLUMNS, columns - column);
          blocks[(height - 1) * DOT_COLUMNS + width - 1](out.at(row, 0) + column, out.stride,
                                                         a.from(row, vector), b.from(column, vector), length);
        }
      });
    }
  });
}

// out[r * columns + c] += a[r] . b[c], over the first `length` numbers. Past them a is zero, and b finite.
template <class Math>
NEVER_INLINE void add_row_products(Arena& arena, float* out, Matrix a, int rows, Matrix b, int columns,
                                   int length) {
  constexpr int STEP = Math::STEP;
  const Arena::Scope scope(arena);
  const int vectors = vectors_for(length), joined = int(divide_up(vectors, STEP));
  const int whole = columns / LANES, done = whole * LANES;
  const Rows sums(out, columns);
  // Turning b over costs less than the sums across lanes that it saves, but only pays for whole vectors.
  const Matrix turned = Matrix::take(arena, Index(joined) * LANES, odd_stride(whole));
  for (int column = 0; column < whole; ++column) {
    for (int v = 0; v < joined; ++v) {
      const Floats* source = b[column * LANES] + v * STEP;
      const int second = v * STEP + 1 < vectors;  // or the first again, which meets zeros
      Floats block[LANES];
      UNROLL for (int i = 0; i < LANES; ++i, source += b.stride) {
        asm("" : "+r"(source));
        block[i] = Math::join_vectors([=](int part) { return source[part * second]; });
      }
      transpose(block);
      write_rows<LANES>(turned.from(v * LANES, column), block);
    }
  }
  const Matrix left = Math::along_rows(arena, a, rows, vectors);
  if (whole)
    multiply_with<Math>(sums, left.scalars(), turned, {rows, int(divide_up(length, STEP)), whole},
                        {nullptr, sums});
  const Matrix rest = Math::along_rows(arena, b.from(done), columns - done, vectors);
  add_dots_with<Math>(sums.from(0, whole), left, rows, rest, columns - done, joined);
}

}  // namespace sasrec
