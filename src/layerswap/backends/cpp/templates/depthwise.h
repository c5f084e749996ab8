// A depthwise convolution over three axes; a 2-d one has no middle axis, a 1-d one only the last.
//
// Lanes run along the channels. A thread takes one *block* (a vector) of channels of one sample, or a few
// if they are neighbours in memory, and copies a *band* of each block's padded input, cut along the first
// axis, into a buffer that stays in cache.
// A *tile* of neighbouring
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

// One block's buffers. `row` and `plane` are the distances along the padded input's middle and first axes.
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
NOINLINE void output_row(const Work& shared, i64 at, vec* y, i64 length, Lookahead (&ahead)[3]) {
  const Work w = shared;
  i64 done = 0;
  for (; done + 7 <= length; done += 7) {
    for (Lookahead& stream : ahead) stream.advance(7);
    tile<Pass, 7>(w, at + done * stride[2], y + done);
  }
  for (; done + 3 <= length; done += 3) tile<Pass, 3>(w, at + done * stride[2], y + done);
  for (; done < length; done++) tile<Pass, 1>(w, at + done * stride[2], y + done);
}

INLINE void fill(vec* to, i64 count, real value) {
  for (i64 i = 0; i < count; i++) to[i] = exact(splat(value));  // too short for a call to memset
}

// The sizes of one call, and the work on one band.
template <class Pass>
struct Bands {
  static constexpr bool forward = std::is_same_v<Pass, Forward>;
  const Arguments& a;
  i64 row, plane, in_plane, out_plane;
  i64 blocks, together;       // all blocks, and those taken at a time
  i64 count, height, planes;  // bands; planes of the output in one; planes of the input that it has room for
  i64 buffer, outputs, each;  // vectors in one block's x, in its y, and in all its buffers
  const int32_t *padded, *plain;  // the `place` of each position, with and without padding
  vec* table;                     // [blocks, tables, taps]

  explicit Bands(const Arguments& a) : a(a) {
    constexpr i64 budget = 128 * 1024 / sizeof(vec);
    row = a.before[2] + a.in[2] + a.after[2];
    plane = row * (a.before[1] + a.in[1] + a.after[1]);
    in_plane = a.in[1] * a.in[2], out_plane = a.out[1] * a.out[2];
    blocks = divide_up(a.channels, lanes);
    const i64 most = smaller(smaller(8, 2 * budget / (plane * span * 2)), a.samples * blocks / a.pool.threads);
    together = divide_up(blocks, divide_up(blocks, channels_last ? larger(most, 1) : 1));
    height = divide_up(a.out[0], divide_up(a.out[0], larger(span, budget / (together * plane * stride[0]))));
    count = divide_up(a.out[0], height);
    planes = height * stride[0] + span;  // the last band also holds what lies past the last window
    buffer = planes * plane, outputs = height * out_plane;
    each = (buffer * (forward ? 1 : 2) + outputs + totals) | 1;  // odd, to spread the blocks over the cache
  }

  // Where position `at` of a channel lies in a tensor with `positions` for each channel.
  i64 address(i64 sample, i64 channel, i64 at, i64 positions) const {
    return channels_last ? (sample * positions + at) * a.channels + channel
                         : (sample * a.channels + channel) * positions + at;
  }
  i64 pitch(i64 positions) const { return channels_last ? a.channels : positions; }

  // One band of `width` channels. Of the `needed` planes from the input's plane `top` on, those from
  // `begin` to `end` exist, and the rest are padding.
  struct Unit {
    i64 band, channel, width, tall, top, needed, begin, end, x_at, y_at;
  };

  Unit unit(i64 index) const {
    const i64 groups = divide_up(blocks, together), sample = index / count / groups;
    Unit u{index % count, index / count % groups * together * lanes};
    u.width = smaller(together * lanes, a.channels - u.channel);
    u.tall = smaller(height, a.out[0] - u.band * height);
    u.top = u.band * height * stride[0] - a.before[0];
    u.needed = (u.tall - 1) * stride[0] + span;
    u.begin = smaller(larger(-u.top, 0), u.needed), u.end = larger(u.begin, smaller(u.needed, a.in[0] - u.top));
    u.x_at = address(sample, u.channel, larger(u.top, 0) * in_plane, a.in[0] * in_plane);
    u.y_at = address(sample, u.channel, u.band * height * out_plane, a.out[0] * out_plane);
    return u;
  }

  void run(vec* memory, real* sums, const Unit& now, const Unit& next) const {
    const auto [band, channel, width, tall, top, needed, begin, end, x_at, y_at] = now;
    const i64 in_all = a.in[0] * in_plane, out_all = a.out[0] * out_plane, advance = height * stride[0];
    const i64 work = divide_up(width, lanes) * tall * out_plane;
    auto in_x = [&](const element* x, const Unit& u) {
      return Lookahead(channels_last, x + u.x_at, pitch(in_all), u.width, (u.end - u.begin) * in_plane, work);
    };
    auto in_y = [&](const Unit& u) {
      return Lookahead(channels_last, a.y + u.y_at, pitch(out_all), u.width, u.tall * out_plane, work);
    };
    Lookahead ahead[] = {in_x(a.x, next), in_y(forward ? now : next), forward ? Lookahead() : in_x(a.dx, now)};
    element* y = a.y + y_at;
    Work w{memory, memory + buffer + outputs + totals, memory + buffer, nullptr, memory + buffer + outputs, row, plane};
    const Work start = w;

    if (end > begin)
      gather<channels_last>(a.x + x_at, pitch(in_all), width, (end - begin) * in_plane, w.x + begin * plane, padded, each);
    if (!forward) gather<channels_last>(y, pitch(out_all), width, tall * out_plane, w.y, plain, each);
    for (i64 c = channel; c < channel + width; c += lanes, w.x += each, w.dx += each, w.y += each, w.total += each) {
      const int used = smaller(lanes, a.channels - c);
      w.table = table + c / lanes * tables * taps;
      for (int i = 0; i < channel_values; i++) w.channel[i] = a.given[i].from(c, used);
      fill(w.x, begin * plane, pad_value);
      fill(w.x + end * plane, (needed - end) * plane, pad_value);
      if (!forward) {
        // The planes that this band shares with the one before carry their sums over.
        const i64 carried = band ? span * plane : 0;
        for (i64 i = 0; i < carried; i++) w.dx[i] = w.dx[advance * plane + i];
        fill(w.dx + carried, buffer - carried, 0);
        fill(w.total, totals, 0);
      }
      for (i64 i = 0; i < tall; i++)
        for (i64 j = 0; j < a.out[1]; j++)
          output_row<Pass>(w, i * stride[0] * plane + j * stride[1] * row, w.y + i * out_plane + j * a.out[2],
                           a.out[2], ahead);
      for (int t = 0; t < totals && !forward; t++) {
        real* to = sums + t * a.channels + c;
        store(to, load(to, used) + w.total[t], used);
      }
    }
    const i64 from = larger(-top, 0), finished = smaller(band + 1 == count ? planes : advance, a.in[0] - top);
    if (forward) scatter<channels_last>(y, pitch(out_all), width, tall * out_plane, start.y, plain, each);
    else if (finished > from)
      scatter<channels_last>(a.dx + x_at, pitch(in_all), width, (finished - from) * in_plane, start.dx + from * plane, padded, each);
  }
};

template <class Pass>
int run(const void* packed) {
  Arguments a;
  memcpy(&a, packed, sizeof a);
  Bands<Pass> bands(a);
  if (bands.buffer > INT32_MAX) return 1;
  const i64 own = bands.together * bands.each, counted = larger(bands.outputs, taps);
  Scratch<vec> memory(a.pool.threads * own + bands.blocks * tables * taps);
  Scratch<int32_t> lookup(bands.planes * bands.in_plane + counted);
  if (!memory.data || !lookup.data) return 1;
  int32_t* place = lookup.data;
  for (i64 i = 0; i < bands.planes; i++)
    for (i64 j = 0; j < a.in[1]; j++)
      for (i64 k = 0; k < a.in[2]; k++) *place++ = i * bands.plane + (a.before[1] + j) * bands.row + a.before[2] + k;
  for (i64 i = 0; i < counted; i++) place[i] = i;
  bands.padded = lookup.data, bands.plain = place, bands.table = memory.data + a.pool.threads * own;

  in_parallel(a.pool, [&](Team team) {
    for (i64 block = team.begin(bands.blocks); block < team.end(bands.blocks); block++)
      for (int t = 0; t < tables; t++)
        gather<false>(a.table[t] + block * lanes * taps, taps, smaller(lanes, a.channels - block * lanes), taps,
                      bands.table + (block * tables + t) * taps, bands.plain, 0);
    vec* buffers = memory.data + team.rank * own;
    for (i64 block = 0; block < bands.together; block++) fill(buffers + block * bands.each, bands.buffer, pad_value);
    team.wait();
    // The backward's bands depend on one another, so one thread takes them all.
    const i64 groups = divide_up(bands.blocks, bands.together), run = bands.forward ? 1 : bands.count;
    const i64 units = a.samples * groups * bands.count / run;
    real* sums = bands.forward ? nullptr : a.sums + team.rank * totals * a.channels;
    for (i64 unit = team.begin(units) * run; unit < team.end(units) * run; unit++)
      bands.run(buffers, sums, bands.unit(unit), bands.unit(smaller(unit + 1, units * run - 1)));
  });
  return 0;
}

ENTRY int forward(const void* arguments) { return run<Forward>(arguments); }
ENTRY int backward(const void* arguments) { return run<Backward>(arguments); }
