// Contiguous sweeps: lanes run along the positions of one channel, which are a row.
#pragma once
#include "tile.h"

// A tile's rows of one sample are a run in memory. Runs lie far apart, so the hardware cannot guess the next.
// The place that comes `lead` elements later is `skip` further on, and from the position `turn` in a run a
// `gap` further still.
struct Runs {
  static constexpr i64 lead = 2048 / sizeof(element);
  i64 gap, skip, turn;

  explicit Runs(const Arguments& a)
      : gap(a.chunk > 1 ? (a.channels - a.together) * a.positions : 0),
        skip(lead + lead / (a.together * a.positions) * gap),
        turn(a.together * a.positions - lead % (a.together * a.positions)) {}
};

// Lane i becomes the reduction of `rows[i]`, for i < count.
template <int width = lanes / 2>
INLINE vec across_rows(Reduction reduction, vec* rows, int count) {
  if (width == lanes / 2 && count == 1) return across_lanes(reduction, rows[0]);
  unroll<width>([&](auto i) INLINED {
    rows[i] = combine(reduction, exchange<width, false>(rows[i], rows[i + width]), exchange<width, true>(rows[i], rows[i + width]));
  });
  if constexpr (width > 1) return across_rows<width / 2>(reduction, rows, count);
  return rows[0];
}

template <class Pass, int index>
NOINLINE void sweep_planes(const Arguments& a, const Tile& tile, const Team& team, Column<Pass>* columns, const Streams<Pass>& given) {
  using Sweep = SweepOf<Pass, index>;
  constexpr i64 block = 64 * lanes;  // elements summed in plain arithmetic
  const Streams<Pass> streams = given;
  const Runs runs(a);
  // Threads that cooperate split the samples, or else the positions.
  const i64 samples = tile.end - tile.begin, positions = a.positions;
  i64 begin = tile.begin, end = tile.end, from = 0, length = positions;
  if (team.size > 1 && (Pass::by_sample || samples >= 4 * team.size)) begin += team.begin(samples), end = tile.begin + team.end(samples);
  else if (team.size > 1) from = team.begin(positions), length = team.end(positions) - from;
  // A row's last vector overlaps the one before, since partial loads and stores are slow.
  const i64 whole = length / lanes * lanes, last = larger(length - lanes, 0);
  const mask counted = whole ? ~first_lanes(whole - last) : first_lanes(length);

  // Each sweep fetches its share of the next tile, if the cache can hold that too. Otherwise memory would rest
  // during all sweeps but the first. Long rows are also fetched into the first cache, just ahead.
  const i64 run = tile.count * positions, next = run + index * run / Pass::sweeps;
  const i64 fits = a.fetches_next ? -1 : 0;

  auto sweep_row = [&](const vec* u, vec* even, Place row, i64 in_run) INLINED {
    auto fetch = [&](auto count, i64 at) INLINED {
      streams.template prefetch<0, Pass::sweeps - 1, divide_up(count, Pass::sweeps), 2>(row.dense - in_run + next + ((uint64_t(in_run + at) / Pass::sweeps) & fits));
      if constexpr (!has_rows)
        streams.template prefetch<index, index, count>(row.dense + at + runs.skip + (in_run + at >= runs.turn ? runs.gap : 0));
    };
    Array<Sweep::reductions> odd;
    Array<Sweep::reductions, Total> total;
    start_terms<Sweep>(even), start_terms<Sweep>(odd);
    if (whole >= block) unroll<Sweep::reductions>([&](auto f) INLINED { total[f].start(Sweep::reduction[f]); });
    i64 at = 0;
    while (at + 2 * lanes <= whole) {
      fetch(std::integral_constant<int, 2 * lanes>{}, at);
      streams.template step<Sweep>(u, even, row + at, lanes);
      streams.template step<Sweep>(u, odd, row + (at + lanes), lanes);
      if ((at += 2 * lanes) % block == 0) hand_over<Sweep>(total, even), hand_over<Sweep>(total, odd);
    }
    if (at < length) fetch(std::integral_constant<int, lanes>{}, last);
    if (at < whole) streams.template step<Sweep>(u, even, row + at, lanes);
    if (!whole) streams.template step<Sweep>(u, odd, row, length, &counted);
    else if (whole < length) streams.template step<Sweep>(u, odd, row + last, lanes, &counted);
    take_terms<Sweep>(even, odd);
    if (whole >= block) unroll<Sweep::reductions>([&](auto f) INLINED { even[f] = combine(Sweep::reduction[f], even[f], total[f].value()); });
  };

  for (i64 j = 0; j < tile.columns() && length; j++) {
    Column<Pass>& column = columns[j];
    const int count = tile.width(j);
    Array<Sweep::reductions, vec[lanes]> rows;
    for (i64 sample = begin, summed = 0; sample < end; sample++) {
      if (sample == begin || Pass::by_sample) column.template prepare<Sweep>(a, tile, sample, j);
      for (int c = 0; c < count; c++) {
        Array<Sweep::uniforms> u;
        Array<Sweep::reductions> terms;
        unroll<Sweep::uniforms>([&](auto i) INLINED { u[i] = lane_of(column.u[i], c); });
        const i64 in_run = (j * lanes + c) * positions + from;
        sweep_row(u, terms, {(sample * a.channels + tile.first) * positions + in_run, sample * positions + from, from}, in_run);
        unroll<Sweep::reductions>([&](auto f) INLINED { rows[f][c] = summed ? combine(Sweep::reduction[f], rows[f][c], terms[f]) : terms[f]; });
      }
      if ((summed += larger(length, lanes)) < block && sample + 1 < end && !Pass::by_sample) continue;
      summed = 0;
      unroll<Sweep::reductions>([&](auto f) INLINED {
        for (int c = count; c < lanes && count > 1; c++) rows[f][c] = vec{};
        column.total[f].take(Sweep::reduction[f], across_rows(Sweep::reduction[f], rows[f], count));
      });
      column.template end_sample<Sweep>(a, tile, sample, j);
    }
  }
}

// Copies a tile of x[N, S, C] into rows, where the sweeps then read it.
template <class Pass>
NOINLINE void stage_transposed(const Arguments& a, const Tile& tile, element* rows, Streams<Pass>& streams) {
  constexpr int place = larger(x_input, 0);
  const element* x = (const element*)a.streams[place] + tile.begin * a.positions * a.channels + tile.first;
  for (i64 j = 0; j < tile.columns(); j++)
    for (i64 at = 0; at < a.positions; at += lanes) {
      const int height = smaller(lanes, a.positions - at), width = tile.width(j);
      vec square[lanes] = {};
      for (int r = 0; r < height; r++) {
        const element* from = x + (at + r) * a.channels + j * lanes;
        prefetch<lanes, 2>(from + a.together);
        square[r] = load(from, width);
      }
      transpose(square);
      for (int c = 0; c < width; c++) store(rows + (j * lanes + c) * a.positions + at, square[c], height);
    }
  streams.in[place] = (const void*)((uintptr_t)rows - (tile.begin * a.channels + tile.first) * a.positions * sizeof(element));
}
