// A norm over x[N, C, S], or x[N, S, C] if `channels_last`, in chunks of samples.
//
// Contiguous: one thread does all sweeps of a channel in a row, so that later ones find it in cache, and
// lanes run along S. Channels-last: lanes run along C, threads split the positions, with a barrier after
// each sweep.
//
// The generated header defines `element` (the type in memory), `inputs`, `is_side[]` (an input of shape
// [N, S]), `is_copy[]` (a forward's result that only keeps a buffer for the backward), and `Forward`
// and `Backward`, whose `per_sample[]` marks the slots that have a value for each sample.
#pragma once
#include "entries.h"
#include "sweep.h"
#include "threads.h"

// Tables of reductions are [chunks, reductions, C] and [N, reductions, C], and results [chunks, C].
struct Arguments : NormArguments {
  Reductions later;  // the backward's; `saved` are the forward's
};

// One chunk: the samples from `begin` to `end`.
struct Chunk {
  i64 index, begin, end;
  Chunk(const Arguments& a, i64 index)
      : index(index), begin(index * a.chunk), end(smaller(begin + a.chunk, a.samples)) {}
};

template <class Pass>
INLINE real* reduction_address(const Arguments& a, int slot, const Chunk& chunk, i64 sample) {
  bool late = slot >= Forward::slots;
  int first = late ? Forward::slots : Forward::given, count = (late ? Backward::slots : Forward::slots) - first;
  const Reductions& reductions = late ? a.later : a.saved;
  return Pass::per_sample[slot] ? reductions.of_sample + (sample * count + slot - first) * a.channels
                                : reductions.of_chunk + (chunk.index * count + slot - first) * a.channels;
}

// Reads the first `count` slots, for one channel or, channels-last, for `width` of them.
template <class Pass, int count>
INLINE void read_slots(const Arguments& a, vec* slot, const Chunk& chunk, i64 sample, i64 channel, int width) {
  slot[0] = splat(chunk.end - chunk.begin);
  slot[1] = splat(a.positions);
  unroll<count - 2>([&](auto i) INLINED {
    Entries given{};
    if constexpr (i + 2 < Forward::given) given = a.given[i];
    else if (sample >= 0 || !Pass::per_sample[i + 2]) given = {reduction_address<Pass>(a, i + 2, chunk, sample), 0, 0, 1};
    slot[i + 2] = channels_last ? get(given, channel, width) : splat(get(given, channel));
  });
}

template <class Pass>
INLINE void write_results(const Arguments& a, const Chunk& chunk, i64 channel, int width) {
  vec slot[Pass::slots];
  Array<Pass::results> result;
  read_slots<Pass, Pass::slots>(a, slot, chunk, -1, channel, width);
  Pass::finish(slot, result);
  const i64 first = chunk.index * a.channels + channel;
  for (int i = 0; i < Pass::results; i++) {
    const Entries& to = a.results[i];
    if (!to.data) continue;
    if (a.in_place && !is_copy[i < Forward::results ? i : 0]) result[i] = get(to, first, width) * real(1 - a.momentum) + result[i] * real(a.momentum);
    for (int lane = 0; lane < width; lane++) set(to, first + lane, result[i][lane]);
  }
}

// The inputs and the output, copied out of Arguments so that stores cannot be taken to change them.
template <class Sweep>
struct Streams {
  Array<inputs, const void*> in;
  element* out;

  INLINE explicit Streams(const Arguments& a) : out(a.out) {
    unroll<inputs>([&](auto i) INLINED { in[i] = a.streams[i]; });
  }

  // `count` lanes of elements at offset `at`, whose side inputs are at `side`. Reductions leave out the lanes
  // that `counted` does not mark.
  INLINE void step(const vec* u, vec* partial, i64 at, i64 side, int count, const mask* counted = {}) const {
    Array<inputs> value;
    Array<Sweep::reductions> term;
    vec stored;
    unroll<inputs>([&](auto i) INLINED {
      if constexpr (!Sweep::reads[i]) return;
      else if constexpr (!is_side[i]) value[i] = load((const element*)in[i] + at, count);
      else if constexpr (channels_last) value[i] = splat(((const real*)in[i])[side]);
      else value[i] = load((const real*)in[i] + side, count);
    });
    Sweep::element(u, value, term, &stored);
    take_terms<Sweep>(partial, term, counted);
    if constexpr (Sweep::stores) store(out + at, stored, count);
  }

  template <int count>
  INLINE void prefetch(i64 at) const {
    unroll<inputs>([&](auto i) INLINED {
      if constexpr (Sweep::reads[i] && !is_side[i]) ::prefetch<count>((const element*)in[i] + at);
    });
    if constexpr (Sweep::stores) ::prefetch<count>(out + at);
  }
};

// What one thread keeps for one channel or, channels-last, for one vector of them.
template <class Pass>
struct Column {
  Array<Pass::most_uniforms> u;
  Array<Pass::slots - Pass::given> partial;
  Array<Pass::slots - Pass::given, Total> total;

  // Moves short sums into the totals, and starts them again.
  template <class Sweep>
  INLINE void hand_over(vec* sums) {
    unroll<Sweep::reductions>([&](auto f) INLINED { total[f].take(Sweep::reduction[f], sums[f]); });
    start_terms<Sweep>(sums);
  }
};

// Contiguous channels are swept a few `together` if their rows are short, so that memory is read in long runs.
// Runs lie far apart, so the hardware cannot guess the next. The place that comes `lead` elements later is
// `skip` further on, and from the position `turn` in a run a `gap` further still.
struct Runs {
  static constexpr i64 lead = 2048 / sizeof(element), most = 16;
  i64 together, gap, skip, turn;

  explicit Runs(const Arguments& a)
      : together(larger(1, smaller(lead / a.positions, smaller(most, a.channels)))),
        gap(a.chunk > 1 ? (a.channels - together) * a.positions : 0),
        skip(lead + lead / (together * a.positions) * gap),
        turn(together * a.positions - lead % (together * a.positions)) {}
};

template <class Pass, class Sweep>
NOINLINE void sweep_channels(const Arguments& a, const Chunk& chunk, i64 first, i64 count, const Runs runs) {
  constexpr i64 block = 64 * lanes;  // elements summed in plain arithmetic
  const Streams<Sweep> streams(a);
  const i64 positions = a.positions, pitch = a.channels * positions;
  // A row's last vector overlaps the one before, since partial loads and stores are slow.
  const i64 whole = positions / lanes * lanes, last = larger(positions - lanes, 0);
  const mask counted = whole ? ~first_lanes(whole - last) : first_lanes(positions);
  Column<Pass> columns[Runs::most];

  auto sweep_row = [&](Column<Pass>& column, i64 sample, i64 in_run) INLINED {
    const i64 row = sample * pitch + first * positions + in_run, side = sample * positions;
    auto fetch = [&](i64 at) INLINED { return row + at + runs.skip + (in_run + at >= runs.turn ? runs.gap : 0); };
    Array<Sweep::uniforms> u;
    Array<Sweep::reductions> even, odd;
    unroll<Sweep::uniforms>([&](auto i) INLINED { u[i] = column.u[i]; });
    start_terms<Sweep>(even), start_terms<Sweep>(odd);
    i64 at = 0;
    while (at + 2 * lanes <= whole) {
      streams.template prefetch<2 * lanes>(fetch(at));
      streams.step(u, even, row + at, side + at, lanes);
      streams.step(u, odd, row + at + lanes, side + at + lanes, lanes);
      if ((at += 2 * lanes) % block == 0) column.template hand_over<Sweep>(even), column.template hand_over<Sweep>(odd);
    }
    if (at < positions) streams.template prefetch<lanes>(fetch(last));
    if (at < whole) streams.step(u, even, row + at, side + at, lanes);
    if (!whole) streams.step(u, odd, row, side, positions, &counted);
    else if (whole < positions) streams.step(u, odd, row + last, side + last, lanes, &counted);
    take_terms<Sweep>(even, odd), take_terms<Sweep>(column.partial, even);
  };

  for (i64 sample = chunk.begin, end = chunk.end, summed = 0; sample < end; sample++) {
    const bool begins = sample == chunk.begin, ends = sample + 1 == end;
    for (i64 c = 0; c < count && (begins || Pass::by_sample); c++) {
      vec slot[Pass::slots];
      read_slots<Pass, Sweep::first>(a, slot, chunk, sample, first + c, 1);
      Sweep::prepare(slot, columns[c].u);
      start_terms<Sweep>(columns[c].partial);
      for (int f = 0; f < Sweep::reductions; f++)
        if (begins || Pass::per_sample[Sweep::first + f]) columns[c].total[f].start(Sweep::reduction[f]);
    }
    for (i64 c = 0; c < count; c++) sweep_row(columns[c], sample, c * positions);
    if ((summed += larger(positions, lanes)) < block && !ends && !Pass::by_sample) continue;
    summed = 0;
    for (i64 c = 0; c < count; c++) {
      columns[c].template hand_over<Sweep>(columns[c].partial);
      unroll<Sweep::reductions>([&](auto f) INLINED {
        if (ends || Pass::per_sample[Sweep::first + f])
          reduction_address<Pass>(a, Sweep::first + f, chunk, sample)[first + c] =
              across_lanes(Sweep::reduction[f], columns[c].total[f].value())[0];
      });
    }
  }
}

template <class Pass>
int run_contiguous(const Arguments& a) {
  const Runs runs(a);
  in_parallel(a.pool, [&](Team team) {
    const i64 units = divide_up(a.samples, a.chunk) * a.channels;
    for (i64 unit = team.begin(units), end = team.end(units); unit < end;) {
      const Chunk chunk(a, unit / a.channels);
      const i64 first = unit % a.channels, count = smaller(runs.together, smaller(a.channels - first, end - unit));
      unroll<Pass::sweeps>([&](auto i) { sweep_channels<Pass, SweepOf<Pass, i>>(a, chunk, first, count, runs); });
      for (i64 c = first; c < first + count && Pass::results; c++) write_results<Pass>(a, chunk, c, 1);
      unit += count;
    }
  });
  return 0;
}

// `height` rows together, which share the loads and stores of a column and still go nearly in order.
template <class Pass, class Sweep, int height>
INLINE void sweep_rows(const Streams<Sweep>& streams, Column<Pass>* column, i64 channels, i64 top) {
  const i64 ahead = top * channels + larger(height * channels, Runs::lead);
  auto rows = [&](i64 channel, int count) INLINED {
    Array<Sweep::uniforms> u;
    Array<Sweep::reductions> partial;
    unroll<Sweep::uniforms>([&](auto i) INLINED { u[i] = column->u[i]; });
    start_terms<Sweep>(partial);
    streams.template prefetch<height * lanes>(ahead + channel * height);
    unroll<height>([&](auto r) INLINED { streams.step(u, partial, (top + r) * channels + channel, top + r, count); });
    take_terms<Sweep>(column->partial, partial);
  };
  i64 channel = 0;
  for (; channel + lanes <= channels; channel += lanes, column++) rows(channel, lanes);
  if (channel < channels) rows(channel, channels - channel);
}

// The rows from `begin` to `end`. Going `back` on every other sweep starts with what is still in cache.
template <class Pass, class Sweep>
NOINLINE void sweep_span(const Arguments& a, Column<Pass>* columns, i64 begin, i64 end, bool back) {
  constexpr i64 block = 256;  // rows summed in plain arithmetic
  const Streams<Sweep> streams(a);
  const i64 channels = a.channels, count = divide_up(channels, lanes), blocks = divide_up(end - begin, block);
  for (i64 c = 0; c < count; c++) start_terms<Sweep>(columns[c].partial);
  for (i64 i = 0; i < blocks; i++) {
    i64 row = begin + (back ? blocks - 1 - i : i) * block;
    const i64 bottom = smaller(row + block, end);
    for (; row + 4 <= bottom; row += 4) sweep_rows<Pass, Sweep, 4>(streams, columns, channels, row);
    for (; row < bottom; row++) sweep_rows<Pass, Sweep, 1>(streams, columns, channels, row);
    for (i64 c = 0; c < count; c++) columns[c].template hand_over<Sweep>(columns[c].partial);
  }
}

template <class Pass, class Sweep>
void sweep_chunk(const Arguments& a, const Chunk& chunk, const Team& team, Column<Pass>* all, bool back) {
  const i64 count = divide_up(a.channels, lanes), samples = chunk.end - chunk.begin;
  Column<Pass>* columns = all + team.rank * count;
  auto width = [&](i64 column) { return smaller(lanes, a.channels - column * lanes); };
  for (i64 c = 0; c < count; c++)
    for (int f = 0; f < Sweep::reductions; f++) columns[c].total[f].start(Sweep::reduction[f]);

  auto span = [&](i64 sample, i64 begin, i64 end) {
    for (i64 c = 0; c < count; c++) {
      vec slot[Pass::slots];
      read_slots<Pass, Sweep::first>(a, slot, chunk, sample, c * lanes, width(c));
      Sweep::prepare(slot, columns[c].u);
    }
    sweep_span<Pass, Sweep>(a, columns, sample * a.positions + begin, sample * a.positions + end, back);
    for (int f = 0; f < Sweep::reductions; f++)
      for (i64 c = 0; c < count && Pass::per_sample[Sweep::first + f]; c++) {
        real* to = reduction_address<Pass>(a, Sweep::first + f, chunk, sample);
        store(to + c * lanes, columns[c].total[f].value(), width(c));
        columns[c].total[f].start(Sweep::reduction[f]);
      }
  };
  if constexpr (Pass::by_sample)
    for (i64 i = team.begin(samples); i < team.end(samples); i++) span(chunk.begin + i, 0, a.positions);
  else
    span(chunk.begin, team.begin(samples * a.positions), team.end(samples * a.positions));

  if (!Sweep::reductions) return;
  team.wait();
  for (int f = 0; f < Sweep::reductions; f++)
    for (i64 c = team.begin(count); c < team.end(count) && !Pass::per_sample[Sweep::first + f]; c++) {
      vec all_threads = identity(Sweep::reduction[f]);
      for (int rank = 0; rank < team.size; rank++)
        all_threads = combine(Sweep::reduction[f], all_threads, all[rank * count + c].total[f].value());
      store(reduction_address<Pass>(a, Sweep::first + f, chunk, 0) + c * lanes, all_threads, width(c));
    }
  team.wait();
}

template <class Pass>
int run_channels_last(const Arguments& a) {
  const i64 count = divide_up(a.channels, lanes);
  Scratch<Column<Pass>> columns(a.pool.threads * count);
  if (missing(columns)) return 1;
  in_parallel(a.pool, [&](Team team) {
    for (i64 index = 0; index * a.chunk < a.samples; index++) {
      Chunk chunk(a, index);
      unroll<Pass::sweeps>([&](auto i) {
        sweep_chunk<Pass, SweepOf<Pass, i>>(a, chunk, team, columns.data, i % 2);
      });
      for (i64 c = team.begin(count); c < team.end(count) && Pass::results; c++)
        write_results<Pass>(a, chunk, c * lanes, smaller(lanes, a.channels - c * lanes));
    }
  });
  return 0;
}

template <class Pass>
int run(const void* packed) {
  Arguments a;
  memcpy(&a, packed, sizeof(NormArguments));
  const i64 each = (Pass::slots - Forward::slots) * a.channels, chunks = divide_up(a.samples, a.chunk);
  Scratch<real> later(each * (chunks + Pass::by_sample * a.samples));
  if (missing(later)) return 1;
  a.later = {later.data, later.data + each * chunks};
  if (a.count) ++*a.count;
  if constexpr (channels_last) return run_channels_last<Pass>(a);
  else return run_contiguous<Pass>(a);
}

ENTRY int forward(const void* arguments) { return run<Forward>(arguments); }
ENTRY int backward(const void* arguments) { return run<Backward>(arguments); }
