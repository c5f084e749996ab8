// What the generated maths looks like, and the folds that templates run it with.
//
// `Forward` and `Backward` each have a table of `slots`: first the `given` outer values, then the folds.
// `Sweep<i>`, for i < sweeps, is one loop over elements:
//
//   prepare(slot, u)            the `uniforms` that the loop reads, from the slots
//   element(u, in, term, out)   at one element: from the inputs that it `reads`, a term for each of its
//                               `folds`, and its `stores`
//   first                       the slot of its first fold
//
// `finish(slot, result)` computes the pass's `results` once all sweeps have run.
#pragma once
#include "functions.h"

enum Fold { sum, amax, amin };

template <class Pass, int index>
using SweepOf = typename Pass::template Sweep<index>;

// An array whose length may be zero.
template <int count, class T = vec>
using Array = T[count ? count : 1];

INLINE vec identity(Fold fold) { return splat(fold == sum ? 0 : fold == amax ? -infinity : infinity); }
INLINE vec combine(Fold fold, vec a, vec b) { return fold == sum ? a + b : fold == amax ? v_max(a, b) : v_min(a, b); }

// Every lane becomes the fold of all lanes.
template <int width = lanes / 2>
INLINE vec across_lanes(Fold fold, vec x) {
  x = combine(fold, exchange<width, false>(x, x), exchange<width, true>(x, x));
  if constexpr (width > 1) return across_lanes<width / 2>(fold, x);
  return x;
}

// A fold of many short partial results. Sums are kept in two reals, so that their error does not grow with
// their length.
struct Total {
  vec high, low;

  INLINE void start(Fold fold) { high = identity(fold), low = vec{}; }

  INLINE void take(Fold fold, vec part) {
    if (fold != sum) return (void)(high = combine(fold, high, part));
    part = exact(part);
    vec next = high + part, added = next - high;
    low += (high - (next - added)) + (part - added);
    high = next;
  }

  INLINE vec value() const { return select(v_abs(high) < infinity, high + low, high); }
};

// Takes one element's terms into `partial`, in all lanes or in those that `counted` marks.
template <class Sweep>
INLINE void take_terms(vec* partial, const vec* term, const mask* counted = nullptr) {
  unroll<Sweep::folds>([&](auto f) INLINED {
    vec next = combine(Sweep::fold[f], partial[f], term[f]);
    partial[f] = counted ? select(*counted, next, partial[f]) : next;
  });
}

template <class Sweep>
INLINE void start_terms(vec* partial) {
  unroll<Sweep::folds>([&](auto f) INLINED { partial[f] = identity(Sweep::fold[f]); });
}

// An outer input: `data`, where it is not null, has one value for each channel (or row); else it is `value`.
struct Given {
  const real* data;
  double value;

  INLINE vec at(i64 index) const { return splat(data ? data[index] : real(value)); }
  INLINE vec from(i64 index, int count) const { return data ? load(data + index, count) : splat(value); }
};
