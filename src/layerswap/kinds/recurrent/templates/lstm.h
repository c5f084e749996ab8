// The recurrence of one LSTM layer in one direction. The caller asks for the products that span the sequence.
//
// A *row* is one sample at one step; rows are stored step by step, as in a PackedSequence. States and their
// gradients are updated in place, one entry for each sample.
//
// Small layers give each thread its own samples, and need no barrier. Large ones (`shared`) give each
// thread a part of the weights, which then stays in its cache, and need two barriers a step.
//
// The generated header defines `inputs`, `Forward`, `Backward` and `accumulates[]`, which marks the
// backward's stores that are summed over rows. A pass's `carried` values are costly ones that several sweeps
// need: the first puts its `carries` after its stores, and the others read them after the inputs.
#pragma once
#include "entries.h"
#include "gemm.h"
#include "sweep.h"

INLINE real* locate(const Place& p, i64 row, i64 sample, i64 thread) {
  return p.data + p.first + row * p.per_row + sample * p.per_sample + thread * p.per_thread;
}

template <class Pass, class Sweep>
INLINE void sweep_units(i64 hidden, vec* slot, real* const* in, real* const* out) {
  Array<Sweep::uniforms> u;
  Array<Sweep::reductions> partial;
  Sweep::prepare(slot, u);
  start_terms<Sweep>(partial);
  auto step = [&](i64 unit, int count) INLINED {
    Array<inputs + Pass::carried> value;
    Array<Sweep::reductions> term;
    Array<Sweep::stores + Sweep::carries> stored;
    unroll<inputs + Pass::carried>([&](auto i) INLINED {
      if constexpr (Sweep::reads[i]) value[i] = load(in[i] + unit, count);
    });
    Sweep::element(u, value, term, stored);
    const mask counted = first_lanes(count);
    take_terms<Sweep>(partial, term, count < lanes ? &counted : nullptr);
    unroll<Sweep::stores>([&](auto i) INLINED {
      if constexpr (std::is_same_v<Pass, Backward>)
        if constexpr (accumulates[i]) stored[i] += load(out[i] + unit, count);
      store(out[i] + unit, stored[i], count);
    });
    unroll<Sweep::carries>([&](auto i) INLINED {
      store(in[Sweep::first_carried + i] + unit, stored[Sweep::stores + i]);
    });
  };
  i64 unit = 0;
  for (; unit + lanes <= hidden; unit += lanes) step(unit, lanes);
  if (unit < hidden) step(unit, hidden - unit);
  unroll<Sweep::reductions>([&](auto f) INLINED { slot[Sweep::first + f] = across_lanes(Sweep::reduction[f], partial[f]); });
}

template <class Pass>
NOINLINE void cell(const Arguments& a, i64 row, i64 sample, i64 thread, vec* carried) {
  constexpr int kept = Forward::slots - Forward::given;
  constexpr bool forward = std::is_same_v<Pass, Forward>;
  vec slot[Pass::slots];
  Array<inputs + Pass::carried, real*> in;
  Array<Pass::stores, real*> out;
  slot[0] = splat(a.hidden);
  for (int i = 1; i < Forward::given; i++) slot[i] = splat(get(a.given[i - 1], row));
  for (int i = 0; i < kept && !forward; i++) slot[Forward::given + i] = splat(a.reductions[row * kept + i]);
  for (int i = 0; i < inputs; i++) in[i] = locate(a.reads[i], row, sample, thread);
  for (int i = 0; i < Pass::carried; i++) in[inputs + i] = (real*)(carried + i * (divide_up(a.hidden, lanes) | 1));
  for (int i = 0; i < Pass::stores; i++) out[i] = locate(a.writes[i], row, sample, thread);
  unroll<Pass::sweeps>([&](auto i) INLINED { sweep_units<Pass, SweepOf<Pass, i>>(a.hidden, slot, in, out); });
  for (int i = 0; i < kept && forward; i++) a.reductions[row * kept + i] = slot[Forward::given + i][0];
}

// One step as one thread sees it: every `stride`th sample from `first`, which balances a packed batch.
struct Step {
  i64 row, first, stride, count;

  Step(const Arguments& a, i64 step, const Team& team)
      : row(a.offsets ? a.offsets[step] : step * a.batch),
        first(a.shared ? 0 : team.rank),
        stride(a.shared ? 1 : team.size),
        count(divide_up((a.offsets ? a.offsets[step + 1] - row : a.batch) - first, stride)) {}

  Rows of_samples(real* data, i64 width) const { return {data + first * width, stride * width}; }
  Rows of_rows(real* data, i64 width) const { return of_samples(data + row * width, width); }

  // Calls body(sample) for the samples whose cells this member of `crew` computes.
  template <class Body>
  INLINE void each(const Team& crew, Body body) const {
    for (i64 i = crew.begin(count); i < crew.end(count); i++) body(first + i * stride);
  }
};

// h is saved as an `element`, and the backward must recompute the same bits to find, say, the largest unit.
inline void round_h(const Arguments& a, i64 sample) {
  for (i64 unit = 0; !std::is_same_v<element, real> && unit < a.fed_back; unit += lanes) {
    real* h = a.h + sample * a.fed_back + unit;
    const int count = smaller(lanes, a.fed_back - unit);
    element rounded[lanes];
    store(rounded, load(h, count));
    store(h, load(rounded), count);
  }
}

inline void record_h(const Arguments& a, const Step& step, i64 sample) {
  if (a.history)
    memcpy(a.history + (step.row + sample) * a.fed_back, a.h + sample * a.fed_back, a.fed_back * sizeof(real));
}

template <bool forward>
int run(const void* packed) {
  Arguments a;
  memcpy(&a, packed, sizeof a);
  Packed recurrent{nullptr, forward ? a.fed_back : a.width, !a.recurrent ? 0 : forward ? a.width : a.fed_back};
  Packed projection{nullptr, forward ? a.hidden : a.fed_back, !a.projection ? 0 : forward ? a.fed_back : a.hidden};
  Scratch<vec> panels(recurrent.vectors() + projection.vectors());
  const i64 own = (forward ? Forward::carried : Backward::carried) * (divide_up(a.hidden, lanes) | 1);
  Scratch<vec> carried(a.pool.threads * own);
  if (missing(panels, carried)) return 1;
  recurrent.data = panels.data;
  projection.data = panels.data + recurrent.vectors();

  in_parallel(a.pool, [&](Team team) {
    recurrent.fill(a.recurrent, forward, team);
    projection.fill(a.projection, forward, team);
    team.wait();
    const Team crew = a.shared ? team : Team{0, 1, nullptr};  // those who work on the same samples
    for (i64 done = 0; done < a.steps; done++) {
      const Step step(a, forward == !a.reverse ? done : a.steps - 1 - done, team);
      const Rows h = step.of_samples(a.h, a.fed_back), product = step.of_rows(a.product, a.width);
      const Rows unprojected = step.of_samples(a.unprojected, a.hidden);
      if constexpr (forward) {
        multiply(step.count, h, recurrent, product, a.add, crew, done % 2);
        crew.wait();
        step.each(crew, [&](i64 sample) {
          round_h(a, sample);
          record_h(a, step, sample);
          cell<Forward>(a, step.row + sample, sample, team.rank, carried.data + team.rank * own);
        });
        crew.wait();
        if (!a.projection) continue;
        multiply(step.count, unprojected, projection, h, false, crew, done % 2);
      } else {
        if (a.projection) {
          step.each(crew, [&](i64 sample) { record_h(a, step, sample); });
          multiply(step.count, h, projection, unprojected, false, crew, done % 2);
          crew.wait();
        }
        step.each(crew, [&](i64 sample) {
          cell<Backward>(a, step.row + sample, sample, team.rank, carried.data + team.rank * own);
        });
        crew.wait();
        multiply(step.count, product, recurrent, h, a.add, crew, done % 2);
      }
      crew.wait();
    }
  });
  return 0;
}

ENTRY int forward(const void* arguments) { return run<true>(arguments); }
ENTRY int backward(const void* arguments) { return run<false>(arguments); }
