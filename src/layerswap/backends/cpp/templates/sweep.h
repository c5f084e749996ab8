// What the generated maths looks like, and the reductions that templates run it with.
//
// `Forward` and `Backward` each have a table of `slots`: first the `given` outer values, then the reductions.
// `Sweep<i>`, for i < sweeps, is one loop over elements:
//
//   prepare(slot, u)            the `uniforms` that the loop reads, from the slots
//   element(u, in, term, out)   at one element: from the inputs that it `reads`, a term for each of its
//                               `reductions`, and its `stores`
//   first                       the slot of its first reduction
//
// `finish(slot, result)` computes the pass's `results` once all sweeps have run.
#pragma once
#include "functions.h"

enum Reduction { sum, amax, amin };

template <class Pass, int index>
using SweepOf = typename Pass::template Sweep<index>;

// An array whose length may be zero.
template <int count, class T = vec>
using Array = T[count ? count : 1];

INLINE vec identity(Reduction reduction) { return splat(reduction == sum ? 0 : reduction == amax ? -infinity : infinity); }
INLINE vec combine(Reduction reduction, vec a, vec b) { return reduction == sum ? a + b : reduction == amax ? v_max(a, b) : v_min(a, b); }

// Every lane becomes the reduction of all lanes.
template <int width = lanes / 2>
INLINE vec across_lanes(Reduction reduction, vec x) {
  x = combine(reduction, exchange<width, false>(x, x), exchange<width, true>(x, x));
  if constexpr (width > 1) return across_lanes<width / 2>(reduction, x);
  return x;
}

// A reduction of many short partial results. Sums are kept in two reals, so that their error does not grow with
// their length.
struct Total {
  vec high, low;

  INLINE void start(Reduction reduction) { high = identity(reduction), low = vec{}; }

  INLINE void take(Reduction reduction, vec part) {
    if (reduction != sum) return (void)(high = combine(reduction, high, part));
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
  unroll<Sweep::reductions>([&](auto f) INLINED {
    vec next = combine(Sweep::reduction[f], partial[f], term[f]);
    partial[f] = counted ? select(*counted, next, partial[f]) : next;
  });
}

template <class Sweep>
INLINE void start_terms(vec* partial) {
  unroll<Sweep::reductions>([&](auto f) INLINED { partial[f] = identity(Sweep::reduction[f]); });
}
