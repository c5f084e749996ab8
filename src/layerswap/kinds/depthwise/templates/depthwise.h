// A depthwise convolution over three axes; a 2-d one has no middle axis, a 1-d one only the last.
//
// Lanes run along the channels, a *block* of them to a vector, and a *tile* of neighbouring outputs is
// computed in registers. The backward adds each tap's gradient into a padded buffer that stays in cache, and
// sums the weights' gradients in the same pass. bands.h walks over contiguous input, and ring.h over
// channels-last input. Each hands the tiles a `Window` onto one block of the padded input:
//
//   x(at), dx[at]       the input and its gradient at a position
//   start(i), row       where the window's plane i begins, and the distance along the middle axis
//   y(r), put(r, v)     read the gradient of the tile's output r, and write that output
//   table, total        the block's part of `Shared::table`, and its sums
//
// The generated header defines `element`, `channels_last`, `pad_value`, and for each axis `size[]`,
// `stride[]` and `dilation[]`. The maths reads x and then the `tables`, at one tap. Its slots are the
// `channel_values`, which are the results of `PerChannel`, x at each tap in `pick[]`, and, in the backward, the
// output's gradient. The backward stores x's gradient and then the `tap_totals`; its results are x's gradient at each tap in `placed[]`,
// and then the `plain_totals`.
#pragma once
#include "entries.h"
#include "sweep.h"
#include "threads.h"

constexpr int taps = size[0] * size[1] * size[2];
constexpr int entries = tables * taps + channel_values, totals = tap_totals * taps + plain_totals;
constexpr int span = (size[0] - 1) * dilation[0] + 1;

// Whether any of `outputs` neighbours reads position `at` through one of `count` taps in a row.
constexpr bool touched(int at, int outputs, int count) {
  for (int k = 0; k < count; k++) {
    const int left = at - k * dilation[2];
    if (left >= 0 && left % stride[2] == 0 && left / stride[2] < outputs) return true;
  }
  return false;
}

// One sweep's work on `count` taps of a row, from `tap` on, for a tile whose first window starts at `at`.
// It goes input by input, so that only one of them takes up registers.
template <class Sweep, int outputs, int count, class Window>
INLINE void sweep_taps(const Window& w, i64 at, int tap, Array<Sweep::uniforms>* u,
                       Array<Sweep::reductions>* partial) {
  constexpr int summed = Sweep::stores ? tap_totals : 0;
  vec in[count][1 + tables];
  Array<summed> total[count];
  unroll<count>([&](auto k) INLINED {
    unroll<tables>([&](auto t) INLINED { in[k][1 + t] = w.table[t * taps + tap + k]; });
    unroll<summed>([&](auto t) INLINED { total[k][t] = w.total[t * taps + tap + k]; });
  });
  unroll<(outputs - 1) * stride[2] + (count - 1) * dilation[2] + 1>([&](auto i) INLINED {
    if constexpr (touched(i, outputs, count)) {
      const vec x = exact(w.x(at + i));  // loaded once, not once a tap
      vec dx = Sweep::stores ? w.dx[at + i] : vec{};
      unroll<count>([&](auto k) INLINED {
        constexpr int left = decltype(i)::value - k * dilation[2], r = left / stride[2];
        if constexpr (touched(left, outputs, 1)) {
          Array<Sweep::reductions> term;
          Array<Sweep::stores> stored;
          in[k][0] = x;
          Sweep::element(u[r], in[k], term, stored);
          take_terms<Sweep>(partial[r], term);
          if constexpr (Sweep::stores > 0) dx += stored[0];
          unroll<summed>([&](auto t) INLINED { total[k][t] += stored[1 + t]; });
        }
      });
      if constexpr (Sweep::stores > 0) w.dx[at + i] = dx;
    }
  });
  unroll<count>([&](auto k) INLINED {
    unroll<summed>([&](auto t) INLINED { w.total[t * taps + tap + k] = total[k][t]; });
  });
}

template <class Sweep, int outputs, class Window>
INLINE void sweep_window(const Window& w, i64 at, Array<Sweep::uniforms>* u, Array<Sweep::reductions>* partial) {
  // As many taps of a row are unrolled together as leave their weights and sums in registers.
  constexpr int most = Sweep::stores && registers < 32 ? 4 : 7;
  constexpr int group = divide_up(size[2], divide_up(size[2], most)), rest = size[2] % group;
  int tap = 0;
#pragma GCC unroll 1
  for (int i = 0; i < size[0]; i++)
#pragma GCC unroll 1
    for (int j = 0; j < size[1]; j++, tap += rest) {
      i64 from = at + w.start(i) + j * dilation[1] * w.row;
#pragma GCC unroll 1
      for (int k = 0; k < size[2] / group; k++, tap += group, from += group * dilation[2])
        sweep_taps<Sweep, outputs, group>(w, from, tap, u, partial);
      if constexpr (rest > 0) sweep_taps<Sweep, outputs, rest>(w, from, tap, u, partial);
    }
}

template <class Pass, int outputs, class Window>
INLINE void tile(const Window& w, i64 at) {
  constexpr bool forward = std::is_same_v<Pass, Forward>;
  auto place = [&](int r, int tap) INLINED {
    const i64 within = tap / size[2] % size[1] * dilation[1] * w.row + tap % size[2] * dilation[2];
    return at + r * stride[2] + w.start(tap / (size[1] * size[2])) + within;
  };
  Array<Pass::slots> slot[outputs];
  // Read where they are needed, so that they take no registers during a sweep.
  auto read_given = [&](int r) INLINED {
    unroll<channel_values>([&](auto i) INLINED { slot[r][i] = w.table[tables * taps + i]; });
    unroll<picks>([&](auto i) INLINED { slot[r][channel_values + i] = w.x(place(r, pick[i])); });
    if constexpr (!forward) slot[r][channel_values + picks] = w.y(r);
  };
  unroll<Pass::sweeps>([&](auto index) INLINED {
    using Sweep = SweepOf<Pass, index>;
    // The backward's last sweep only stores. Its results come first, as they share work with its uniforms.
    constexpr bool storing = Sweep::stores > 0;
    Array<Sweep::uniforms> u[outputs];
    Array<Sweep::reductions> partial[outputs];
    Array<plain_totals> total = {};
    unroll<outputs>([&](auto r) INLINED {
      read_given(r);
      Sweep::prepare(slot[r], u[r]);
      start_terms<Sweep>(partial[r]);
      if constexpr (storing) {
        Array<Pass::results> result;
        Pass::finish(slot[r], result);
        unroll<places>([&](auto i) INLINED { w.dx[place(r, placed[i])] += result[i]; });
        unroll<plain_totals>([&](auto t) INLINED { total[t] += result[places + t]; });
      }
    });
    unroll<storing ? plain_totals : 0>([&](auto t) INLINED { w.total[tap_totals * taps + t] += total[t]; });
    sweep_window<Sweep, outputs>(w, at, u, partial);
    unroll<outputs>([&](auto r) INLINED {
      unroll<Sweep::reductions>([&](auto f) INLINED { slot[r][Sweep::first + f] = partial[r][f]; });
    });
  });
  unroll<forward ? outputs : 0>([&](auto r) INLINED {
    Array<Pass::results> result;
    read_given(r);
    Pass::finish(slot[r], result);
    w.put(r, result[0]);
  });
}

// Calls body(outputs, first) for the tiles of a row. Seven accumulators hide the latency of a multiply-add
// and leave registers for the taps.
template <class Body>
INLINE void each_tile(i64 length, Body body) {
  i64 done = 0;
  for (; done + 7 <= length; done += 7) body(std::integral_constant<int, 7>{}, done);
  for (; done + 3 <= length; done += 3) body(std::integral_constant<int, 3>{}, done);
  for (; done < length; done++) body(std::integral_constant<int, 1>{}, done);
}

INLINE void fill(vec* to, i64 count, real value) {
  for (i64 i = 0; i < count; i++) to[i] = exact(splat(value));  // too short for a call to memset
}

// Sums go from a short run's `partial` ones to a thread's, so that their error does not grow with the image.
INLINE void hand_over(vec* partial, vec* sums, i64 count) {
  for (i64 i = 0; i < count; i++) sums[i] += partial[i], partial[i] = vec{};
}

// What the threads of one call share.
struct Shared {
  const Arguments& a;
  const i64 blocks = divide_up(a.channels, lanes);
  const i64 row = a.before[2] + a.input[2] + a.after[2], plane = row * (a.before[1] + a.input[1] + a.after[1]);
  const i64 in_plane = a.input[1] * a.input[2], out_plane = a.output[1] * a.output[2];
  const Scratch<vec> table{blocks * entries};                                // [blocks, entries]
  const Scratch<vec> sums{a.dx ? a.pool.threads * blocks * totals : 0};      // [threads, blocks, totals]

  // Channels-last input is read in place, so its last block overlaps the one before.
  INLINE i64 first_channel(i64 block) const {
    return channels_last ? smaller(block * lanes, a.channels - lanes) : block * lanes;
  }

  vec* sums_of(int rank) const { return sums.data + rank * blocks * totals; }

  NOINLINE void begin(const Team& team) const {
    for (i64 block = team.begin(blocks); block < team.end(blocks); block++) {
      const i64 channel = first_channel(block), width = smaller(lanes, a.channels - channel);
      vec* to = table.data + block * entries;
      for (int t = 0; t < tables; t++)
        for (int lane = 0; lane < lanes; lane++) {
          const Entries from = a.given[t];
          const i64 first = (channel + smaller(lane, width - 1)) * taps;
          for (int tap = 0; tap < taps; tap++) ((real*)(to + t * taps + tap))[lane] = get(from, first + tap);
        }
      Array<PerChannel::slots> slot;
      for (int i = 0; i < PerChannel::slots; i++) slot[i] = get(a.given[tables + i], channel, width);
      PerChannel::finish(slot, to + tables * taps);
    }
    if (a.dx) fill(sums_of(team.rank), blocks * totals, 0);
    team.wait();
  }

  NOINLINE void end(const Team& team) const {
    if (!a.dx) return;
    team.wait();
    for (i64 block = team.begin(blocks); block < team.end(blocks); block++)
      for (int t = 0; t < totals; t++) {
        vec sum = {};
        for (int rank = 0; rank < team.size; rank++) sum += sums_of(rank)[block * totals + t];
        const bool by_tap = t < tap_totals * taps;
        real* to = by_tap ? a.total[t / taps] + t % taps : a.total[t - tap_totals * (taps - 1)];
        for (i64 c = block * lanes; c < smaller(block * lanes + lanes, a.channels); c++)
          to[by_tap ? c * taps : c] = sum[c - first_channel(block)];
      }
  }
};
