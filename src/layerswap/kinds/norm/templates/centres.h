// Choosing the centres of a sweep that takes sums of squares about them. schedule/centres.py has the maths.
//
// A sweep's `centres` are the slots just before its `first`. For each, `deviations[]` is the reduction that sums
// x - centre. For each reduction, `about[]` is the centre of its squares or -1, and `scale[]` their scale.
#pragma once
#include "tile.h"

template <class Pass, class Sweep>
INLINE real* centre_address(const Arguments& a, int centre, const Tile& tile, i64 column) {
  return reduction_address<Pass>(a, Sweep::first - Sweep::centres + centre, tile, 0) + column * lanes;
}

template <class Pass, class Sweep>
INLINE vec joined_total(const Arguments& a, int f, const Tile& tile, i64 column) {
  return load(reduction_address<Pass>(a, Sweep::first + f, tile, 0) + column * lanes, tile.width(column));
}

// The mean of x - centre, after a sweep over `count` elements of each channel.
template <class Pass, class Sweep>
INLINE vec mean_deviation(const Arguments& a, int centre, const Tile& tile, i64 column, i64 count) {
  const int f = Sweep::deviations[centre];
  return joined_total<Pass, Sweep>(a, f, tile, column) * (real(1) / (Pass::per_group[Sweep::first + f] ? count * a.group : count));
}

// Sweeps a few elements about centres of zero. Returns how many it took of each channel.
template <class Pass, class Sweep>
NOINLINE i64 sweep_few(const Arguments& a, const Tile& tile, const Team& team, Column<Pass>* columns, const Streams<Pass>& streams) {
  // Neighbouring pixels are alike, so the places lie far apart. Steps of the golden ratio avoid the images' corners.
  const i64 elements = (tile.end - tile.begin) * a.positions, run = channels_last ? 1 : smaller(lanes, a.positions);
  const i64 places = channels_last ? smaller(8, elements) : elements < 256 * lanes ? 1 : 4;
  const mask counted = first_lanes(run);
  for (i64 j = team.begin(tile.columns()); j < team.end(tile.columns()); j++) {
    Column<Pass>& column = columns[j];
    for (int k = 0; k < Sweep::centres; k++) store(centre_address<Pass, Sweep>(a, k, tile, j), vec{}, tile.width(j));
    for (i64 i = 0; i < places; i++) {
      const i64 element = elements * (uint32_t((i + 1) * 2654435769) * 0x1p-32);
      const i64 sample = tile.begin + element / a.positions, at = smaller(element % a.positions / run * run, a.positions - run);
      const i64 row = sample * a.positions + at, first = tile.first + j * lanes;
      if (i == 0 || Pass::by_sample) column.template prepare<Sweep>(a, tile, sample, j);
      Array<Sweep::reductions> terms;
      start_terms<Sweep>(terms);
      if constexpr (channels_last) streams.template step<Sweep>(column.u, terms, {row * a.channels + first, row, 0}, tile.width(j));
      for (int c = 0; c < tile.width(j) && !channels_last; c++) {
        Array<Sweep::uniforms> u;
        Array<Sweep::reductions> along;
        unroll<Sweep::uniforms>([&](auto n) INLINED { u[n] = lane_of(column.u[n], c); });
        start_terms<Sweep>(along);
        streams.template step<Sweep>(u, along, {(sample * a.channels + first + c) * a.positions + at, row, at}, run, &counted);
        unroll<Sweep::centres>([&](auto k) INLINED {
          constexpr int f = Sweep::deviations[k];
          terms[f] = select(first_lanes(c), terms[f], across_lanes(sum, along[f]));
        });
      }
      unroll<Sweep::centres>([&](auto k) INLINED { column.total[Sweep::deviations[k]].take(sum, terms[Sweep::deviations[k]]); });
    }
  }
  return places * run;
}

// Moves each centre to the mean that the last sweep found, unless that is not finite.
template <class Pass, class Sweep>
void move_centres(const Arguments& a, const Tile& tile, const Team& team, i64 count) {
  for (i64 j = team.begin(tile.columns()); j < team.end(tile.columns()); j++)
    for (int k = 0; k < Sweep::centres; k++) {
      real* centre = centre_address<Pass, Sweep>(a, k, tile, j);
      const vec old = load(centre, tile.width(j)), mean = old + mean_deviation<Pass, Sweep>(a, k, tile, j, count);
      store(centre, select(v_abs(mean) < infinity, mean, old), tile.width(j));
    }
  team.wait();
}

// Whether any centre lay so far from the mean that its squares lost digits or overflowed. All threads agree.
template <class Pass, class Sweep>
bool is_off_centre(const Arguments& a, const Tile& tile, i64 count) {
  mask off = {};
  for (i64 j = 0; j < tile.columns(); j++)
    unroll<Sweep::reductions>([&](auto f) INLINED {
      if constexpr (constexpr int k = Sweep::about[f]; k >= 0) {
        constexpr real scale = Sweep::scale[f];
        const vec squares = joined_total<Pass, Sweep>(a, f, tile, j);
        const vec deviations = joined_total<Pass, Sweep>(a, Sweep::deviations[k], tile, j) * scale;
        off |= deviations * (mean_deviation<Pass, Sweep>(a, k, tile, j, count) * scale) > squares * real(most_cancelled);
        if (scale == 1) off |= squares == infinity;
      }
    });
  return across_lanes(sum, select(off, splat(1), vec{}))[0] > 0;
}
