// A depthwise convolution on channels-last input with at least one block of channels.
//
// The input is read in place, in the order of memory. A *ring* holds the last `span` padded planes: for each
// position a pointer to its channels or to the padding, and in the backward the sums of x's gradient, which
// are written out as their plane leaves the ring.
#pragma once
#include <numeric>
#include "depthwise.h"

// A whole plane ahead is more than the first cache holds, so this fetches into the second.
template <int count>
INLINE void fetch_ahead(const element* from) {
  unroll<divide_up(count * sizeof(element), 64)>([&](auto i) INLINED { __builtin_prefetch((const char*)from + 64 * i, 0, 2); });
}

// A store that does not read its cache line first. `to` is aligned to a vector, and a fence must follow.
#if defined(__AVX512F__)
constexpr bool can_stream = std::is_same_v<element, real>;
INLINE void stream(element* to, vec value) { _mm512_stream_ps((float*)to, (__m512)value); }
INLINE void fence() { _mm_sfence(); }
#else
constexpr bool can_stream = false;  // a narrower vector fills only a part of a line
INLINE void stream(element*, vec) {}
INLINE void fence() {}
#endif

struct Window {
  const element* const* source;
  vec* dx;
  element* output;
  vec *table, *total;
  const i64* starts;
  const element* padding;
  i64 row, channel, channels;

  INLINE vec x(i64 at) const {
    constexpr bool rounds = sizeof(element) == 2 && pad_value != 0;
    return rounds && source[at] == padding ? splat(pad_value) : load(source[at] + channel);
  }
  INLINE i64 start(int i) const { return starts[i]; }
  INLINE vec y(int r) const { return load(output + r * channels + channel); }
  INLINE void put(int r, vec value) const { store(output + r * channels + channel, value); }
};

// One thread's ring, for the blocks from `begin` to `end` of one sample.
template <class Pass>
struct Ring {
  static constexpr bool forward = std::is_same_v<Pass, Forward>;
  const Shared& s;
  const element* padding;
  const element** source;
  vec *dx, *total;  // [blocks, each] and [blocks, totals]
  i64 each, sample, begin, end;
  const Arguments& a = s.a;
  // A gradient of this size leaves the cache before anything reads it.
  const bool streams = can_stream && !forward && a.channels % lanes == 0 && (uintptr_t)a.dx % vector_bytes == 0 &&
                       a.samples * a.input[0] * s.in_plane * a.channels * sizeof(element) >= (8 << 20);

  i64 x_at(i64 plane) const { return (sample * a.input[0] + plane - a.before[0]) * s.in_plane * a.channels; }
  bool exists(i64 plane) const { return plane >= a.before[0] && plane < a.before[0] + a.input[0]; }

  // Calls body(place in the ring, offset in the plane) for each position that is not padding along the plane.
  template <class Body>
  INLINE void each_position(i64 plane, Body body) const {
    const i64 corner = plane % span * s.plane + a.before[1] * s.row + a.before[2], channels = a.channels;
    for (i64 j = 0, at = 0; j < a.input[1]; j++)
      for (i64 place = corner + j * s.row, last = place + a.input[2]; place < last; place++, at += channels)
        body(place, at);
  }

  void enter(i64 plane) const {
    const element* x = exists(plane) ? a.x + x_at(plane) : nullptr;
    each_position(plane, [&](i64 place, i64 at) INLINED { source[place] = x ? x + at : padding; });
  }

  NOINLINE void leave(i64 plane) const {
    const i64 first = begin * lanes, last = end * lanes, limit = a.channels - lanes, apart = each;
    if (exists(plane)) {
      element* to = a.dx + x_at(plane);
      each_position(plane, [&, own = dx + begin * each](i64 place, i64 at) INLINED {
        const vec* from = own + place;
        if (streams)
          for (i64 c = first; c < last; c += lanes, from += apart) stream(to + at + c, *from);
        else
          for (i64 c = first; c < last; c += lanes, from += apart) store(to + at + smaller(c, limit), *from);
      });
    }
    for (i64 block = begin; block < end; block++) fill(dx + block * each + plane % span * s.plane, s.plane, 0);
  }

  NOINLINE void output_plane(i64 index) const {
    constexpr int spread = smaller(stride[0] * stride[1] * stride[2], 8);  // inputs for each output
    const i64 top = index * stride[0], channels = a.channels, first = begin, last = end, apart = each;
    i64 starts[size[0]];
    for (int i = 0; i < size[0]; i++) starts[i] = (top + i * dilation[0]) % span * s.plane;
    element* const y = a.y + (sample * a.output[0] + index) * s.out_plane * channels;
    const element *next_x = a.x + x_at(top + span), *next_y = y + s.out_plane * channels;
    const element* next_dx = forward ? nullptr : a.dx + x_at(top);
    vec *const table = s.table.data, *const own_dx = dx, *const own_total = total;
    Window w{source, dx, y, table, total, starts, padding, s.row, 0, channels};
    for (i64 j = 0; j < a.output[1]; j++)
      each_tile(a.output[2], [&](auto outputs, i64 k) INLINED {
        const i64 done = (j * a.output[2] + k) * channels, at = j * stride[1] * w.row + k * stride[2];
        w.output = y + done;
        for (i64 block = first; block < last; block++) {
          // Tiles cut across the order of memory, so the next plane is fetched along it meanwhile.
          const i64 ahead = done + block * lanes * outputs;
          fetch_ahead<outputs * lanes * spread>(next_x + ahead * spread);
          fetch_ahead<outputs * lanes>(next_y + ahead);
          if (!forward && !streams) fetch_ahead<outputs * lanes * spread>(next_dx + ahead * spread);
          w.channel = smaller(block * lanes, channels - lanes), w.table = table + block * entries;
          if (!forward) w.dx = own_dx + block * apart, w.total = own_total + block * totals;
          tile<Pass, outputs>(w, at);
        }
      });
  }

  // The output planes from `first` to `last`. The backward takes all of them.
  void run(i64 first, i64 last, vec* sums) const {
    i64 entered = first * stride[0], summed = 0;
    for (i64 index = first; index < last; index++) {
      for (; entered < index * stride[0] + span; entered++) {
        if (!forward && entered >= span) leave(entered - span);
        enter(entered);
      }
      output_plane(index);
      summed += s.out_plane;
      if (!forward && (summed >= 1024 || index + 1 == last))
        hand_over(total + begin * totals, sums + begin * totals, (end - begin) * totals), summed = 0;
    }
    for (i64 plane = entered - span; !forward && plane < larger(entered, a.before[0] + a.input[0]); plane++)
      leave(plane);
  }
};

template <class Pass>
int run(const void* packed) {
  constexpr bool forward = Ring<Pass>::forward;
  Arguments a;
  memcpy(&a, packed, sizeof a);
  const Shared s{a};
  const i64 places = span * s.plane, each = places | 1;  // odd, to spread the blocks over the cache
  const i64 own = forward ? 0 : s.blocks * (each + totals);
  const Scratch<vec> memory(a.pool.threads * own);
  const Scratch<const element*> sources(a.pool.threads * (places + 8));
  const Scratch<element> padding(s.blocks * lanes);
  if (missing(s.table, s.sums, memory, sources, padding)) return 1;
  for (i64 block = 0; block < s.blocks; block++) store(padding.data + block * lanes, splat(pad_value));

  in_parallel(a.pool, [&](Team team) {
    vec* dx = memory.data + team.rank * own;
    const element** source = sources.data + team.rank * (places + 8);
    Ring<Pass> ring{s, padding.data, source, dx, forward ? dx : dx + s.blocks * each, each, 0, 0, s.blocks};
    fill(dx, own, 0);
    for (i64 place = 0; place < places; place++) source[place] = padding.data;
    s.begin(team);
    // Threads share a sample by its planes. The backward's depend on one another, so it splits the channels.
    const i64 parts = forward ? a.output[0] : smaller(team.size / std::gcd(a.samples, team.size), s.blocks);
    const i64 first = team.begin(a.samples * parts), last = team.end(a.samples * parts);
    for (ring.sample = first / parts; ring.sample * parts < last; ring.sample++) {
      const i64 from = larger(first - ring.sample * parts, 0), to = smaller(last - ring.sample * parts, parts);
      if (!forward) ring.begin = s.blocks * from / parts, ring.end = s.blocks * to / parts;
      if (from < to) ring.run(forward ? from : 0, forward ? to : a.output[0], forward ? nullptr : s.sums_of(team.rank));
    }
    if (ring.streams) fence();
    s.end(team);
  });
  return 0;
}

ENTRY int forward(const void* arguments) { return run<Forward>(arguments); }
ENTRY int backward(const void* arguments) { return run<Backward>(arguments); }
