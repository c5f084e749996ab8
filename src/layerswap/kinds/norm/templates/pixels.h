// Channels-last sweeps: lanes run along the channels of one position, which are a row. A tile has all channels.
#pragma once
#include "tile.h"

// `height` rows together, which share the loads and stores of a column and still go nearly in order.
template <class Pass, int index, int height>
INLINE void sweep_rows(const Streams<Pass>& streams, Column<Pass>* column, i64 channels, i64 top) {
  using Sweep = SweepOf<Pass, index>;
  const i64 ahead = top * channels + larger(height * channels, 8192 / sizeof(element));
  auto rows = [&](i64 channel, int count) INLINED {
    Array<Sweep::uniforms> u;
    Array<Sweep::reductions> partial;
    unroll<Sweep::uniforms>([&](auto i) INLINED { u[i] = column->u[i]; });
    start_terms<Sweep>(partial);
    streams.template prefetch<index, index, height * lanes, 2>(ahead + channel * height);
    unroll<height>([&](auto r) INLINED { streams.template step<Sweep>(u, partial, {(top + r) * channels + channel, top + r, 0}, count); });
    take_terms<Sweep>(column->partial, partial);
  };
  i64 channel = 0;
  for (; channel + lanes <= channels; channel += lanes, column++) rows(channel, lanes);
  if (channel < channels) rows(channel, channels - channel);
}

// The rows from `begin` to `end`. Going backwards in every other sweep starts with what is still in cache.
template <class Pass, int index>
NOINLINE void sweep_span(const Arguments& a, Column<Pass>* columns, const Streams<Pass>& given, i64 begin, i64 end) {
  using Sweep = SweepOf<Pass, index>;
  constexpr i64 block = 256;  // rows summed in plain arithmetic
  const Streams<Pass> streams = given;
  const i64 channels = a.channels, blocks = divide_up(end - begin, block);
  for (i64 c = 0; c < a.columns; c++) start_terms<Sweep>(columns[c].partial);
  for (i64 i = 0; i < blocks; i++) {
    i64 row = begin + (index % 2 ? blocks - 1 - i : i) * block;
    const i64 bottom = smaller(row + block, end);
    for (; row + 4 <= bottom; row += 4) sweep_rows<Pass, index, 4>(streams, columns, channels, row);
    for (; row < bottom; row++) sweep_rows<Pass, index, 1>(streams, columns, channels, row);
    for (i64 c = 0; c < a.columns; c++) hand_over<Sweep>(columns[c].total, columns[c].partial);
  }
}

template <class Pass, int index>
void sweep_pixels(const Arguments& a, const Tile& tile, const Team& team, Column<Pass>* columns, const Streams<Pass>& streams) {
  using Sweep = SweepOf<Pass, index>;
  const i64 samples = tile.end - tile.begin;
  auto span = [&](i64 sample, i64 begin, i64 end) {
    for (i64 c = 0; c < a.columns; c++) columns[c].template prepare<Sweep>(a, tile, sample, c);
    sweep_span<Pass, index>(a, columns, streams, sample * a.positions + begin, sample * a.positions + end);
    for (i64 c = 0; c < a.columns; c++) columns[c].template end_sample<Sweep>(a, tile, sample, c);
  };
  if constexpr (Pass::by_sample)
    for (i64 i = team.begin(samples); i < team.end(samples); i++) span(tile.begin + i, 0, a.positions);
  else
    span(tile.begin, team.begin(samples * a.positions), team.end(samples * a.positions));
}
