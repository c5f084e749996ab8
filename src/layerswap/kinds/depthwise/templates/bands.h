// A depthwise convolution on contiguous input.
//
// A thread takes one block of one sample, and transposes a *band* of it, cut along the first axis, into a
// padded buffer that stays in cache. That keeps all lanes busy whatever the plane's size, the stride and the
// dilation.
#pragma once
#include "depthwise.h"

// From `width` channels that lie `pitch` apart to a vector for each position p, at `place[p]`.
NOINLINE void gather(const element* from, i64 pitch, int width, i64 positions, vec* to, const int32_t* place) {
  auto square = [&](i64 p, int count) INLINED {
    vec rows[lanes];
    const element* row = from + p;
    unroll<lanes>([&](auto i) INLINED {
      __builtin_prefetch(row + 4 * lanes);
      rows[i] = load(row, count);
      row += i + 1 < width ? pitch : 0;  // spare lanes repeat the last channel
    });
    transpose(rows);
    unroll<lanes>([&](auto i) INLINED {
      if (i < count) to[place[p + i]] = rows[i];
    });
  };
  if (positions < lanes) return square(0, positions);
  for (i64 p = 0; p < positions; p += lanes) square(smaller(p, positions - lanes), lanes);
}

NOINLINE void scatter(element* to, i64 pitch, int width, i64 positions, const vec* from, const int32_t* place) {
  auto square = [&](i64 p, int count) INLINED {
    vec rows[lanes];
    unroll<lanes>([&](auto i) INLINED { rows[i] = from[place[p + smaller(i, count - 1)]]; });
    transpose(rows);
    unroll<lanes>([&](auto i) INLINED {
      __builtin_prefetch(to + i * pitch + p + 4 * lanes, 1);
      if (i < width) store(to + i * pitch + p, rows[i], count);
    });
  };
  if (positions < lanes) return square(0, positions);
  for (i64 p = 0; p < positions; p += lanes) square(smaller(p, positions - lanes), lanes);
}

// Fetches what a later gather or scatter will touch, a few cache lines at a time, while the maths runs.
struct Lookahead {
  const char *line = nullptr, *end = nullptr;
  i64 runs = 0, length = 0, pitch = 0, pace = 0;

  Lookahead() = default;

  // The arguments are those of gather, and the number of outputs over which to spread the work.
  Lookahead(const element* start, i64 apart, i64 width, i64 positions, i64 outputs)
      : runs(width), length(positions * sizeof(element)), pitch(apart * sizeof(element)) {
    if (length == pitch) length *= runs, runs = 1;
    line = (const char*)start, end = line + length;
    runs = length > 0 ? runs : 0;
    pace = divide_up(7 * runs * divide_up(length, 64), outputs);
  }

  // For a tile of seven outputs.
  INLINE void advance() {
    for (i64 left = pace; left > 0 && runs > 0;) {
      for (; left > 0 && line < end; left--, line += 64) __builtin_prefetch(line, 0, 2);
      if (line >= end) end += pitch, line = end - length, runs--;
    }
  }
};

struct Window {
  vec *input, *dx, *output, *table, *total;
  i64 row, plane;

  INLINE vec x(i64 at) const { return input[at]; }
  INLINE i64 start(int i) const { return i * dilation[0] * plane; }
  INLINE vec y(int r) const { return output[r]; }
  INLINE void put(int r, vec value) const { output[r] = value; }
};

template <class Pass>
NOINLINE void output_row(const Window& shared, i64 at, vec* y, i64 length, Lookahead (&ahead)[3]) {
  Window w = shared;
  each_tile(length, [&](auto outputs, i64 first) INLINED {
    if constexpr (outputs == 7)
      for (Lookahead& stream : ahead) stream.advance();
    w.output = y + first;
    tile<Pass, outputs>(w, at + first * stride[2]);
  });
}

// The sizes of one call's bands, and the work on one.
template <class Pass>
struct Bands {
  static constexpr bool forward = std::is_same_v<Pass, Forward>;
  static constexpr i64 budget = 128 * 1024 / sizeof(vec);
  const Shared& s;
  const Arguments& a = s.a;
  const i64 count = divide_up(a.output[0], larger(span, budget / (s.plane * stride[0])));
  const i64 height = divide_up(a.output[0], count);  // planes of the output
  const i64 planes = height * stride[0] + span;   // of the input, with what lies past the last window
  const i64 buffer = planes * s.plane, outputs = height * s.out_plane;
  const i64 own = buffer * (forward ? 1 : 2) + outputs + totals;  // vectors for each thread
  const Scratch<vec> memory{a.pool.threads * own};
  const Scratch<int32_t> padded{planes * s.in_plane}, plain{outputs};  // the `place` of each position

  // One band of `width` channels. Of the `needed` planes from the input's plane `top` on, those from
  // `begin` to `end` exist, and the rest are padding.
  struct Unit {
    i64 band, block, width, tall, top, needed, begin, end, x_at, y_at;
  };

  Unit unit(i64 index) const {
    Unit u{index % count, index / count % s.blocks};
    const i64 channel = index / count / s.blocks * a.channels + u.block * lanes;
    u.width = smaller(lanes, a.channels - u.block * lanes);
    u.tall = smaller(height, a.output[0] - u.band * height);
    u.top = u.band * height * stride[0] - a.before[0];
    u.needed = (u.tall - 1) * stride[0] + span;
    u.begin = smaller(larger(-u.top, 0), u.needed);
    u.end = larger(u.begin, smaller(u.needed, a.input[0] - u.top));
    u.x_at = (channel * a.input[0] + larger(u.top, 0)) * s.in_plane;
    u.y_at = (channel * a.output[0] + u.band * height) * s.out_plane;
    return u;
  }

  void run(const Team& team, const Unit& now, const Unit& next) const {
    const auto [band, block, width, tall, top, needed, begin, end, x_at, y_at] = now;
    const i64 plane = s.plane, in_all = a.input[0] * s.in_plane, out_all = a.output[0] * s.out_plane;
    const i64 advance = height * stride[0], work = tall * s.out_plane;
    auto in_x = [&](const element* x, const Unit& u) {
      return Lookahead(x + u.x_at, in_all, u.width, (u.end - u.begin) * s.in_plane, work);
    };
    const Unit& of_y = forward ? now : next;
    Lookahead ahead[] = {in_x(a.x, next), {a.y + of_y.y_at, out_all, of_y.width, of_y.tall * s.out_plane, work},
                         forward ? Lookahead() : in_x(a.dx, now)};
    vec *x = memory.data + team.rank * own, *y = x + buffer, *total = y + outputs, *dx = total + totals;

    fill(x, begin * plane, pad_value);
    fill(x + end * plane, (needed - end) * plane, pad_value);
    if (end > begin) gather(a.x + x_at, in_all, width, (end - begin) * s.in_plane, x + begin * plane, padded.data);
    if (!forward) {
      gather(a.y + y_at, out_all, width, work, y, plain.data);
      // The planes that this band shares with the one before carry their sums over.
      const i64 carried = band ? span * plane : 0;
      for (i64 i = 0; i < carried; i++) dx[i] = dx[advance * plane + i];
      fill(dx + carried, buffer - carried, 0);
    }
    const Window w{x, dx, y, s.table.data + block * entries, total, s.row, plane};
    for (i64 i = 0; i < tall; i++)
      for (i64 j = 0; j < a.output[1]; j++)
        output_row<Pass>(w, i * stride[0] * plane + j * stride[1] * s.row, y + i * s.out_plane + j * a.output[2],
                         a.output[2], ahead);
    if (forward) return scatter(a.y + y_at, out_all, width, work, y, plain.data);
    hand_over(total, s.sums_of(team.rank) + block * totals, totals);
    const i64 from = larger(-top, 0), finished = smaller(band + 1 == count ? planes : advance, a.input[0] - top);
    if (finished > from)
      scatter(a.dx + x_at, in_all, width, (finished - from) * s.in_plane, dx + from * plane, padded.data);
  }
};

template <class Pass>
int run(const void* packed) {
  Arguments a;
  memcpy(&a, packed, sizeof a);
  const Shared s{a};
  const Bands<Pass> bands{s};
  if (bands.buffer > INT32_MAX || missing(s.table, s.sums, bands.memory, bands.padded, bands.plain)) return 1;
  int32_t* place = bands.padded.data;
  for (i64 i = 0; i < bands.planes; i++)
    for (i64 j = 0; j < a.input[1]; j++)
      for (i64 k = 0; k < a.input[2]; k++) *place++ = i * s.plane + (a.before[1] + j) * s.row + a.before[2] + k;
  for (i64 i = 0; i < bands.outputs; i++) bands.plain.data[i] = i;

  in_parallel(a.pool, [&](Team team) {
    vec* own = bands.memory.data + team.rank * bands.own;
    fill(own, bands.buffer, pad_value);
    fill(own + bands.buffer + bands.outputs, totals, 0);
    s.begin(team);
    // The backward's bands depend on one another, so one thread takes them all.
    const i64 run = bands.forward ? 1 : bands.count, all = a.samples * s.blocks * bands.count;
    for (i64 unit = team.begin(all / run) * run; unit < team.end(all / run) * run; unit++)
      bands.run(team, bands.unit(unit), bands.unit(smaller(unit + 1, all - 1)));
    s.end(team);
  });
  return 0;
}

ENTRY int forward(const void* arguments) { return run<Forward>(arguments); }
ENTRY int backward(const void* arguments) { return run<Backward>(arguments); }
