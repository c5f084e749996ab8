// A depthwise convolution over three axes; a 2-d one has no middle axis, a 1-d one only the last.
//
// Lanes run along the channels. A thread takes one vector of channels of one sample, and copies a *band* of
// its padded input, cut along the first axis, into a buffer that stays in cache. A *tile* of neighbouring
// outputs is then computed in registers. The backward adds each tap's gradient into a second such buffer,
// and sums the weights' gradients in the same pass.
//
// The generated header defines `element`, `channels_last`, `pad_value`, and for each axis `size[]`,
// `stride[]` and `dilation[]`. The maths reads x and then the `tables`, at one tap. Its slots are the
// `channel_values`, x at each tap in `pick[]`, and, in the backward, the output's gradient. The backward
// stores x's gradient and then the `tap_totals`; its results are x's gradient at each tap in `placed[]`,
// and then the `plain_totals`.
#pragma once
#include "planes.h"
#include "sweep.h"
#include "threads.h"

constexpr int taps = size[0] * size[1] * size[2], totals = tap_totals * taps + plain_totals;
constexpr int span = (size[0] - 1) * dilation[0] + 1;
constexpr int group = smaller(size[2], 7);  // taps of a row that are unrolled together

struct Arguments {
  Pool pool;
  i64 samples, channels, in[3], out[3], before[3], after[3];
  const element* x;
  element* y;   // backward: its gradient
  element* dx;
  real* sums;   // [threads, totals, C], zeroed
  Array<tables, const real*> table;  // [C, taps] each
  Array<channel_values, Given> given;
};

// One thread's buffers. `row` and `plane` are the distances along the padded input's middle and first axes.
struct Work {
  vec *x, *dx, *y, *table, *total;
  i64 row, plane;
  Array<channel_values> channel;

  INLINE i64 offset(int tap) const {
    return tap / (size[1] * size[2]) * dilation[0] * plane + tap / size[2] % size[1] * dilation[1] * row +
           tap % size[2] * dilation[2];
  }
};

// Whether any of `outputs` neighbours reads position `at` through one of `count` taps in a row.
constexpr bool touched(int at, int outputs, int count) {
  for (int k = 0; k < count; k++)
    if (int left = at - k * dilation[2]; left >= 0 && left % stride[2] == 0 && left / stride[2] < outputs) return true;
  return false;
}

// One sweep's work on `count` taps of a row, from `tap` on, for a tile whose first window starts at `at`.
template <class Sweep, int outputs, int count>
INLINE void sweep_taps(const Work& w, i64 at, int tap, Array<Sweep::uniforms>* u, Array<Sweep::folds>* partial) {
  constexpr int reach = (outputs - 1) * stride[2] + (count - 1) * dilation[2] + 1;
  vec x[reach], dx[reach];
  unroll<reach>([&](auto i) INLINED {
    if constexpr (touched(i, outputs, count)) {
      x[i] = w.x[at + i];
      if constexpr (Sweep::stores > 0) dx[i] = w.dx[at + i];
    }
  });
  unroll<count>([&](auto k) INLINED {
    vec in[1 + tables];
    Array<tap_totals> total;
    unroll<tables>([&](auto t) INLINED { in[1 + t] = w.table[t * taps + tap + k]; });
    unroll<Sweep::stores ? tap_totals : 0>([&](auto t) INLINED { total[t] = w.total[t * taps + tap + k]; });
    unroll<outputs>([&](auto r) INLINED {
      constexpr int i = r * stride[2] + decltype(k)::value * dilation[2];
      Array<Sweep::folds> term;
      Array<Sweep::stores> stored;
      in[0] = x[i];
      Sweep::element(u[r], in, term, stored);
      take_terms<Sweep>(partial[r], term);
      if constexpr (Sweep::stores > 0) {
        dx[i] += stored[0];
        for (int t = 0; t < tap_totals; t++) total[t] += stored[1 + t];
      }
    });
    unroll<Sweep::stores ? tap_totals : 0>([&](auto t) INLINED { w.total[t * taps + tap + k] = total[t]; });
  });
  unroll<Sweep::stores ? reach : 0>([&](auto i) INLINED {
    if constexpr (touched(i, outputs, count)) w.dx[at + i] = dx[i];
  });
}

template <class Pass, int outputs>
INLINE void tile(const Work& w, i64 at, vec* y) {
  constexpr bool forward = std::is_same_v<Pass, Forward>;
  Array<Pass::slots> slot[outputs];
  unroll<outputs>([&](auto r) INLINED {
    unroll<channel_values>([&](auto i) INLINED { slot[r][i] = w.channel[i]; });
    unroll<picks>([&](auto i) INLINED { slot[r][channel_values + i] = w.x[at + r * stride[2] + w.offset(pick[i])]; });
    if constexpr (!forward) slot[r][channel_values + picks] = y[r];
  });
  unroll<Pass::sweeps>([&](auto index) INLINED {
    using Sweep = SweepOf<Pass, index>;
    Array<Sweep::uniforms> u[outputs];
    Array<Sweep::folds> partial[outputs];
    unroll<outputs>([&](auto r) INLINED { Sweep::prepare(slot[r], u[r]), start_terms<Sweep>(partial[r]); });
    int tap = 0;
#pragma GCC unroll 1
    for (int i = 0; i < size[0]; i++)
#pragma GCC unroll 1
      for (int j = 0; j < size[1]; j++) {
        i64 from = at + i * dilation[0] * w.plane + j * dilation[1] * w.row;
#pragma GCC unroll 1
        for (int k = 0; k < size[2] / group; k++, tap += group, from += group * dilation[2])
          sweep_taps<Sweep, outputs, group>(w, from, tap, u, partial);
        if constexpr (size[2] % group > 0) sweep_taps<Sweep, outputs, size[2] % group>(w, from, tap, u, partial);
        tap += size[2] % group;
      }
    unroll<outputs>([&](auto r) INLINED {
      unroll<Sweep::folds>([&](auto f) INLINED { slot[r][Sweep::first + f] = partial[r][f]; });
    });
  });
  Array<plain_totals> total = {};
  unroll<outputs>([&](auto r) INLINED {
    Array<Pass::results> result;
    Pass::finish(slot[r], result);
    if constexpr (forward) {
      y[r] = result[0];
    } else {
      unroll<places>([&](auto i) INLINED { w.dx[at + r * stride[2] + w.offset(placed[i])] += result[i]; });
      unroll<plain_totals>([&](auto t) INLINED { total[t] += result[places + t]; });
    }
  });
  unroll<forward ? 0 : plain_totals>([&](auto t) INLINED { w.total[tap_totals * taps + t] += total[t]; });
}

// One row of outputs. Seven accumulators hide the latency of a multiply-add and leave registers for the taps.
template <class Pass>
NOINLINE void output_row(const Work& shared, i64 at, vec* y, i64 length) {
  const Work w = shared;
  i64 done = 0;
  for (; done + 7 <= length; done += 7) tile<Pass, 7>(w, at + done * stride[2], y + done);
  for (; done + 3 <= length; done += 3) tile<Pass, 3>(w, at + done * stride[2], y + done);
  for (; done < length; done++) tile<Pass, 1>(w, at + done * stride[2], y + done);
}

inline void fill(vec* to, i64 count, real value) {
  for (i64 i = 0; i < count; i++) to[i] = splat(value);
}

// The sizes of one call, and the work on one band.
struct Bands {
  const Arguments& a;
  i64 row, plane, in_plane, out_plane, height, planes, count;
  const int32_t *padded = nullptr, *plain = nullptr;  // the `place` of each position, with and without padding

  explicit Bands(const Arguments& a) : a(a) {
    row = a.before[2] + a.in[2] + a.after[2];
    plane = row * (a.before[1] + a.in[1] + a.after[1]);
    in_plane = a.in[1] * a.in[2], out_plane = a.out[1] * a.out[2];
    constexpr i64 budget = 128 * 1024 / sizeof(vec);
    count = divide_up(a.out[0], larger(span, budget / (plane * stride[0])));
    height = divide_up(a.out[0], count);  // in planes of the output
    count = divide_up(a.out[0], height);
    planes = height * stride[0] + span;  // of the input, with room for those past the last window
  }

  // Where position `at` of a channel lies in a tensor with `positions` for each channel.
  i64 address(i64 sample, i64 channel, i64 at, i64 positions) const {
    return channels_last ? (sample * positions + at) * a.channels + channel
                         : (sample * a.channels + channel) * positions + at;
  }
  i64 pitch(i64 positions) const { return channels_last ? a.channels : positions; }

  template <class Pass>
  void run(Work& w, i64 sample, i64 channel, i64 band) const {
    constexpr bool forward = std::is_same_v<Pass, Forward>;
    const int width = smaller(lanes, a.channels - channel);
    const i64 inputs = a.in[0] * in_plane, outputs = a.out[0] * out_plane;
    const i64 first = band * height, tall = smaller(height, a.out[0] - first);
    const i64 top = first * stride[0] - a.before[0];  // the input plane at the buffer's start
    const i64 needed = (tall - 1) * stride[0] + span;
    const i64 begin = smaller(larger(-top, 0), needed), end = larger(begin, smaller(needed, a.in[0] - top));
    const i64 x_at = address(sample, channel, larger(top, 0) * in_plane, inputs);
    element* y = a.y + address(sample, channel, first * out_plane, outputs);

    fill(w.x, begin * plane, pad_value);
    fill(w.x + end * plane, (needed - end) * plane, pad_value);
    gather<channels_last>(a.x + x_at, pitch(inputs), width, (end - begin) * in_plane, w.x + begin * plane, padded);
    if constexpr (!forward) {
      gather<channels_last>(y, pitch(outputs), width, tall * out_plane, w.y, plain);
      // The planes that this band shares with the last one carry their sums over.
      const i64 carried = band ? span * plane : 0;
      memmove(w.dx, w.dx + height * stride[0] * plane, carried * sizeof(vec));
      fill(w.dx + carried, planes * plane - carried, 0);
    }
    for (i64 i = 0; i < tall; i++)
      for (i64 j = 0; j < a.out[1]; j++)
        output_row<Pass>(w, i * stride[0] * plane + j * stride[1] * row, w.y + i * out_plane + j * a.out[2], a.out[2]);
    if constexpr (forward) {
      scatter<channels_last>(y, pitch(outputs), width, tall * out_plane, w.y, plain);
    } else {
      const i64 finished = smaller(band + 1 == count ? planes : height * stride[0], a.in[0] - top), from = larger(-top, 0);
      if (finished > from)
        scatter<channels_last>(a.dx + x_at, pitch(inputs), width, (finished - from) * in_plane, w.dx + from * plane, padded);
    }
  }
};

template <class Pass>
int run(const void* packed) {
  constexpr bool forward = std::is_same_v<Pass, Forward>;
  Arguments a;
  memcpy(&a, packed, sizeof a);
  Bands bands(a);
  const i64 buffer = bands.planes * bands.plane, outputs = bands.height * bands.out_plane;
  const i64 each = buffer * (forward ? 1 : 2) + outputs + tables * taps + totals;
  const i64 inputs = bands.planes * bands.in_plane, counted = larger(outputs, taps);
  if (buffer > INT32_MAX) return 1;
  Scratch<vec> buffers(a.pool.threads * each);
  Scratch<int32_t> lookup(inputs + counted);
  if (!buffers.data || !lookup.data) return 1;
  int32_t* place = lookup.data;
  for (i64 i = 0; i < bands.planes; i++)
    for (i64 j = 0; j < a.in[1]; j++)
      for (i64 k = 0; k < a.in[2]; k++) *place++ = i * bands.plane + (a.before[1] + j) * bands.row + a.before[2] + k;
  for (i64 i = 0; i < counted; i++) place[i] = i;
  bands.padded = lookup.data, bands.plain = place;

  in_parallel(a.pool, [&](Team team) {
    Work w;
    w.row = bands.row, w.plane = bands.plane;
    w.x = buffers.data + team.rank * each, w.y = w.x + buffer, w.table = w.y + outputs;
    w.total = w.table + tables * taps, w.dx = w.total + totals;
    fill(w.x, buffer, pad_value);
    // The backward's bands depend on one another, so one thread takes them all.
    const i64 blocks = divide_up(a.channels, lanes), together = forward ? 1 : bands.count;
    const i64 units = a.samples * blocks * bands.count / together;
    for (i64 unit = team.begin(units) * together; unit < team.end(units) * together; unit++) {
      const i64 sample = unit / bands.count / blocks, channel = unit / bands.count % blocks * lanes;
      const int width = smaller(lanes, a.channels - channel);
      for (int t = 0; t < tables; t++)
        gather<false>(a.table[t] + channel * taps, taps, width, taps, w.table + t * taps, bands.plain);
      for (int i = 0; i < channel_values; i++) w.channel[i] = a.given[i].from(channel, width);
      fill(w.total, forward ? 0 : totals, 0);
      bands.run<Pass>(w, sample, channel, unit % bands.count);
      for (int t = 0; t < totals && !forward; t++) {
        real* to = a.sums + (team.rank * totals + t) * a.channels + channel;
        store(to, load(to, width) + w.total[t], width);
      }
    }
  });
  return 0;
}

extern "C" int forward(const void* arguments) { return run<Forward>(arguments); }
extern "C" int backward(const void* arguments) { return run<Backward>(arguments); }
