// Elementary functions on vectors, each good to about one fp32 rounding.
#pragma once

#include "memory.h"

namespace sasrec {

constexpr float LOG2_E = 1.44269504089f;

template <int N>
ALWAYS_INLINE Floats polynomial(Floats x, const float (&highest_first)[N]) {
  Floats sum = splat(highest_first[0]);
  UNROLL for (int i = 1; i < N; ++i) sum = sum * x + highest_first[i];
  return sum;
}

// Exactly 0 for -inf, so that masked logits carry no weight at all.
ALWAYS_INLINE Floats exp2_nonpositive(Floats x) {
  return exp2_from(x, [](Floats fraction) __attribute__((always_inline)) {
    return polynomial(fraction, {.00132647461f, .0096715204f, .0555073377f, .24022242f, .693146978f, 1.f});
  });
}

ALWAYS_INLINE Floats exp_nonpositive(Floats x) { return exp2_nonpositive(x * LOG2_E); }

struct ValueAndSlope {
  Floats value, slope;
};

ALWAYS_INLINE ValueAndSlope softplus(Floats x) {
  const Floats small = exp_nonpositive(-abs(x));
  // log(1 + e) = 2 atanh(e / (2 + e))
  const Floats z = small / (2 + small);
  const Floats series = polynomial(z * z, {2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f});
  return {max(Floats{}, x) + z * series, (x > 0 ? splat(1) : small) / (1 + small)};
}

// The exact (erf) form. The normal distribution's tail is its density times a fitted polynomial.
ALWAYS_INLINE ValueAndSlope gelu(Floats x) {
  const Floats bell = exp2_nonpositive(x * x * (-LOG2_E / 2)), t = 1 / (1 + .28f * abs(x));
  const Floats tail = bell * t *
                      polynomial(t, {-.000401127279f, -.104683583f, .389413076f, -.238589273f, .271211585f,
                                     .0663077713f, .116741538f});
  const Floats below = x > 0 ? 1 - tail : tail;
  return {x * below, below + x * bell * .398942280401f};
}

ALWAYS_INLINE Floats column_max(Matrix x, int rows) {
  Floats tops[4] = {x[0][0], x[0][0], x[0][0], x[0][0]};
  for (int row = 1; row < rows % 4; ++row) tops[row] = x[row][0];
  for (int row = rows % 4; row < rows; row += 4) {
    UNROLL for (int i = 0; i < 4; ++i) tops[i] = max(tops[i], x[row + i][0]);
  }
  return max(max(tops[0], tops[1]), max(tops[2], tops[3]));
}

}  // namespace sasrec
