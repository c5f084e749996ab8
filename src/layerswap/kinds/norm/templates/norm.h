// Every norm, over x[N, C, S], or x[N, S, C] if `channels_last`.
//
// A formula sees a chunk of samples of one channel, or a `group` of channels of one sample. A tile is a chunk
// of some whole groups. One thread does all sweeps of a tile in a row, so that later ones find it in cache. If
// tiles are too few for that, the threads `cooperate` on each, with a barrier after each sweep.
#pragma once
#include "centres.h"
#include "planes.h"
#include "pixels.h"

// Joins the totals of all threads, and of each group, in the table of reductions.
template <class Pass, class Sweep>
void join(const Arguments& a, const Tile& tile, const Team& team, Column<Pass>* all) {
  const i64 columns = tile.columns(), groups = tile.count / a.group;
  team.wait();
  unroll<Sweep::reductions>([&](auto f) {
    for (i64 c = team.begin(columns); c < team.end(columns) && !Pass::per_sample[Sweep::first + f]; c++) {
      vec joined = all[c].total[f].value();
      for (int rank = 1; rank < team.size; rank++)
        joined = combine(Sweep::reduction[f], joined, all[rank * a.columns + c].total[f].value());
      store(reduction_address<Pass>(a, Sweep::first + f, tile, 0) + c * lanes, joined, tile.width(c));
    }
  });
  team.wait();
  if (a.group == 1) return;
  unroll<Sweep::reductions>([&](auto f) {
    for (i64 g = team.begin(groups); g < team.end(groups) && Pass::per_group[Sweep::first + f]; g++) {
      real* members = reduction_address<Pass>(a, Sweep::first + f, tile, 0) + g * a.group;
      vec joined = identity(Sweep::reduction[f]);
      for (i64 c = 0; c < a.group; c += lanes) {
        const int width = smaller(lanes, a.group - c);
        joined = select(first_lanes(width), combine(Sweep::reduction[f], joined, load(members + c, width)), joined);
      }
      joined = across_lanes(Sweep::reduction[f], joined);
      for (i64 c = 0; c < a.group; c += lanes) store(members + c, joined, smaller(lanes, a.group - c));
    }
  });
  team.wait();
}

template <class Pass>
NOINLINE void write_results(const Arguments& a, const Tile& tile, i64 column) {
  vec slot[Pass::slots];
  Array<Pass::results> result;
  read_slots<Pass, Pass::slots>(a, slot, tile, tile.begin, column);
  Pass::finish(slot, result);
  const i64 first = tile.index * a.channels + tile.first + column * lanes;
  const int width = tile.width(column);
  for (int i = 0; i < Pass::results; i++) {
    const Entries& to = a.results[i];
    if (!to.data) continue;
    if (a.in_place && !is_copy[i < Forward::results ? i : 0])
      result[i] = get(to, first, width) * real(1 - a.momentum) + result[i] * real(a.momentum);
    set(to, first, result[i] * real(a.share), width);
  }
}

// `all` holds the columns of each thread of `team`.
template <class Pass>
void run_tile(const Arguments& a, const Tile& tile, const Team& team, Column<Pass>* all, const Streams<Pass>& streams) {
  Column<Pass>* own = all + team.rank * a.columns;
  const i64 columns = tile.columns();
  unroll<Pass::sweeps>([&](auto i) {
    using Sweep = SweepOf<Pass, i>;
    if (i < a.first_sweep || i >= a.end_sweep) return;
    auto start = [&] {
      for (i64 c = 0; c < columns; c++)
        for (int f = 0; f < Sweep::reductions; f++) own[c].total[f].start(Sweep::reduction[f]);
    };
    auto sweep = [&] {
      start();
      if constexpr (channels_last) sweep_pixels<Pass, i>(a, tile, team, own, streams);
      else sweep_planes<Pass, i>(a, tile, team, own, streams);
      if constexpr (Sweep::reductions > 0) join<Pass, Sweep>(a, tile, team, all);
    };
    if constexpr (Sweep::centres > 0) {
      start();
      const i64 few = sweep_few<Pass, Sweep>(a, tile, team, own, streams), count = (tile.end - tile.begin) * a.positions;
      join<Pass, Sweep>(a, tile, team, all);
      move_centres<Pass, Sweep>(a, tile, team, few);
      sweep();
      if (!is_off_centre<Pass, Sweep>(a, tile, count)) return;
      move_centres<Pass, Sweep>(a, tile, team, count);
    }
    sweep();
  });
  if constexpr (Pass::results > 0)
    for (i64 c = team.begin(columns); c < team.end(columns) && a.writes_results; c++) write_results<Pass>(a, tile, c);
}

template <class Pass>
int run(const void* packed) {
  Arguments a;
  memcpy(&a, packed, sizeof(NormArguments));
  a.chunks = divide_up(a.samples, a.chunk), a.columns = divide_up(a.together, lanes);
  const i64 threads = a.pool.threads, each = (Pass::slots - Forward::slots) * a.channels;
  const Sums<Pass> sums(a);
  Scratch<real> later(a.later.of_chunk ? 0 : each * (a.chunks + Pass::by_sample * a.samples));
  Scratch<Column<Pass>> columns(threads * a.columns);
  Scratch<element> staged(a.transposed * threads * a.together * a.positions);
  if (missing(later, columns, staged, sums.memory)) return 1;
  if (later.data) a.later = {later.data, later.data + each * a.chunks};
  if (a.count) ++*a.count;

  in_parallel(a.pool, [&](Team team) {
    const Team alone{0, 1, nullptr};
    const Team &sharing = a.cooperate ? alone : team, &working = a.cooperate ? team : alone;
    Streams<Pass> streams(a);
    sums.start(team.rank, streams);
    // Threads share out whole groups or, channels-last, whole chunks.
    const i64 unit = channels_last ? a.channels : a.group, units = a.chunks * a.channels / unit;
    for (i64 at = sharing.begin(units) * unit, end = sharing.end(units) * unit, summed = 0; at < end;) {
      const i64 index = at / a.channels, first = at % a.channels;
      const Tile tile{index, index * a.chunk, smaller((index + 1) * a.chunk, a.samples), first,
                      smaller(a.together, smaller(a.channels - first, end - at))};
      if constexpr (has_rows && x_input >= 0)
        if (a.transposed) stage_transposed(a, tile, staged.data + team.rank * a.together * a.positions, streams);
      run_tile<Pass>(a, tile, working, columns.data + sharing.rank * a.columns, streams);
      at += tile.count;
      if ((summed += tile.count) >= sums.block) sums.hand_over(team.rank), summed = 0;
    }
    if (streams.past_cache) finish_stores_past_cache();
    sums.finish(team);
  });
  return 0;
}

ENTRY int forward(const void* arguments) { return run<Forward>(arguments); }
ENTRY int backward(const void* arguments) { return run<Backward>(arguments); }
