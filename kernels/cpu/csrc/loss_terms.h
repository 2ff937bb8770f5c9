// The arithmetic of each loss, for one vector of tokens. Objective, in spec/config.py, defines them.
#pragma once

#include <cmath>

#include "functions.h"

namespace sasrec {

enum class LossKind { bce, bpr, softmax };

// Negatives arrive in columns of logits, any number at a time, with -inf where one does not count.
class LossTerms {
  LossKind kind;
  Floats weight;  // of each lane's loss in the batch's; 0 where there is no target
  Floats positive;
  Floats loss = {}, dpositive = {};
  Floats top, others = {};  // softmax: the largest logit so far, and the negatives' sum of exp(logit - top)

 public:
  // `factor` weighs BCE's positive term, or each of BPR's terms.
  LossTerms(LossKind loss_kind, Floats positive_logits, Floats weights, float factor)
      : kind(loss_kind),
        weight(kind == LossKind::bpr ? weights * factor : weights),
        positive(positive_logits),
        top(positive) {
    if (kind != LossKind::bce) return;
    const ValueAndSlope term = softplus(-positive);
    loss = term.value * factor;
    dpositive = -term.slope * factor;
  }

  // Turns logits into their gradients. For the softmax they are not final until `correct` is given
  // them and this result, once every negative is in.
  Floats take(Matrix logits, int count) {
    if (kind == LossKind::softmax) {
      const Floats before = std::exchange(top, max(top, column_max(logits, count)));
      others = others * exp_nonpositive(before - top) + exponentiate(logits, count, top);
      return top;
    }
    const Floats base = kind == LossKind::bpr ? positive : Floats{}, lane_weight = weight;
    Floats values = {}, slopes = {};
    for (int k = 0; k < count; ++k) {
      const ValueAndSlope term = softplus(logits[k][0] - base);
      values += term.value, slopes += term.slope;
      logits[k][0] = term.slope * lane_weight;
    }
    loss += values;
    if (kind == LossKind::bpr) dpositive -= slopes;
    return top;
  }

  // Gives the sum.
  static Floats exponentiate(Matrix logits, int count, Floats shift) {
    constexpr int RUN = 64;  // short runs keep a long sum accurate
    Floats total = {};
    for (int first = 0; first < count; first += RUN) {
      Floats sum = {};
      for (int k = first; k < std::min(count, first + RUN); ++k)
        sum += logits[k][0] = exp_nonpositive(logits[k][0] - shift);
      total += sum;
    }
    return total;
  }

  void correct(Matrix gradients, int count, Floats shift) const {
    if (kind != LossKind::softmax) return;
    const Floats factor = exp_nonpositive(shift - top) * weight / total();
    for (int k = 0; k < count; ++k) gradients[k][0] *= factor;
  }

  // Once every negative is in: adds the positive's gradient to `sum`, and gives the lanes' weighted loss.
  double finish(Floats& sum) {
    if (kind == LossKind::softmax) {
      dpositive = -others / total();
      for (int lane = 0; lane < LANES; ++lane) {
        const double gap = top[lane] - positive[lane];
        loss[lane] = float(gap + std::log(double(others[lane]) + (gap ? std::exp(-gap) : 1)));
      }
    }
    sum += dpositive * weight;
    double weighted = 0;
    for (int lane = 0; lane < LANES; ++lane) weighted += double(loss[lane]) * weight[lane];
    return weighted;
  }

 private:
  Floats total() const { return others + exp_nonpositive(positive - top); }
};

}  // namespace sasrec
