// Runs a step over time, one tile of one sample at a time, so that the tile's state stays in L1.
//
// Inputs and outputs pass through the thread's memory a chunk of steps at a time. The forward saves the state
// before each chunk. The backward recomputes a chunk's states from that, and then goes back through them.
#pragma once
#include "threads.h"

template <int type>
using Element = std::conditional_t<type == 0, real, std::conditional_t<type == 1, Half, BFloat16>>;

constexpr i64 tiles_from(int first, int end = grid_axes) { return first < end ? grid[first] * tiles_from(first + 1, end) : 1; }

struct Tile {
  const Arguments& call;
  real* memory;
  i64 sample, index[grid_axes + 1] = {};
  i64 split, thread;  // which copy of a summed gradient it adds to
  int valid;          // elements along the lanes

  Tile(const Arguments& call, real* memory, i64 number, i64 split, i64 thread)
      : call(call), memory(memory), split(split), thread(thread) {
    for (int a = grid_axes - 1; a >= 0; a--) index[a] = number % grid[a], number /= grid[a];
    sample = number, valid = smaller(tile_width, lane_size - index[lane_axis] * tile_width);
  }

  i64 row(i64 step) const { return (call.reverse ? call.steps - 1 - step : step) * call.batch + sample; }
  bool is_live(i64 step) const { return !call.live || ((const real*)call.live)[row(step)] != 0; }

  // Whether it is the first of the tiles that have the same part of a field.
  bool leads(const Field& field) const {
    for (int a = 0; a < grid_axes; a++)
      if (!field.grid_strides[a] && index[a]) return false;
    return true;
  }
};

template <class T>
INLINE void fetch(real* to, const T* from, i64 stride, int count) {
  if (stride != 1) {
    for (int i = 0; i < count; i++)
      if constexpr (std::is_same_v<T, real>) to[i] = from[i * stride];
      else to[i] = load(from + i * stride, 1)[0];
    return;
  }
  int at = 0;
  for (; at + lanes <= count; at += lanes) store(to + at, load(from + at));
  if (at < count) store(to + at, load(from + at, count - at));
}

template <bool adds, class T>
INLINE void put(T* to, const real* from, i64 stride, int count) {
  auto one = [&](T* to, vec value, int count) INLINED { store(to, adds ? load(to, count) + value : value, count); };
  if (stride != 1) {
    for (int i = 0; i < count; i++)
      if constexpr (std::is_same_v<T, real>) to[i * stride] = adds ? to[i * stride] + from[i] : from[i];
      else store(to + i * stride, splat(from[i]), 1);
    return;
  }
  int at = 0;
  for (; at + lanes <= count; at += lanes) one(to + at, load(from + at), lanes);
  if (at < count) one(to + at, load(from + at), count - at);
}

// Copies between a field's array and its tensor. Those per row have `count` steps from `first`.
template <class Pass, int f, bool reads>
NOINLINE void copy(const Tile& tile, i64 first, int count) {
  constexpr Field field = Pass::fields[f];
  constexpr int last = tile_axes - 1;
  constexpr i64 pitch = divide_up(field.extents[last], pad) * pad, stride = field.extents[last] > 1 ? field.strides[last] : 1;
  const Arguments& call = tile.call;
  auto* tensor = (Element<field.type>*)call.tensors[f];
  real* array = tile.memory + field.start;
  if (!tensor || (!field.summed && (!reads || field.arriving) && !tile.leads(field))) {
    if (reads) memset(array, 0, count * field.size * sizeof(real));
    return;
  }
  for (int a = 0; a < grid_axes; a++) tensor += tile.index[a] * field.grid_strides[a];
  const int length = field.along_lanes && lane_size % tile_width ? tile.valid : field.extents[last];
  for (int t = 0; t < count; t++) {
    i64 vector = field.per == Per::row ? tile.row(first + t) : field.per == Per::sample ? tile.sample : 0;
    if (field.role == Role::checkpoint) vector = first / chunk * call.batch + tile.sample;
    if (field.summed) vector += field.per == Per::call ? tile.thread : tile.split * call.batch * (field.per == Per::row ? call.steps : 1);
    for (i64 line = 0; line < divide_up(field.size, pitch); line++) {
      auto* there = tensor + vector * field.width;
      i64 rest = line;
      unroll<last>([&](auto back) INLINED {
        constexpr int d = last - 1 - back;
        there += rest % field.extents[d] * field.strides[d], rest /= field.extents[d];
      });
      real* here = array + t * field.size + line * pitch;
      if constexpr (reads) fetch(here, there, stride, length);
      else put<field.summed>(there, here, stride, length);
    }
  }
}

template <class Pass, class Body>
INLINE void each_field(Body body) {
  unroll<sizeof Pass::fields / sizeof(Field)>([&](auto f) INLINED { body(f); });
}

template <class Pass, Role role, bool per_row, bool reads>
INLINE void copy_all(const Tile& tile, i64 first = 0, int count = 1) {
  each_field<Pass>([&](auto f) INLINED {
    constexpr Field field = Pass::fields[f];
    if constexpr (field.role == role && (field.per == Per::row) == per_row) copy<Pass, f, reads>(tile, first, count);
  });
}

// Zeroes the outputs of step `t` of a chunk, or else those that are sums over the steps.
template <class Pass, bool per_row>
INLINE void clear_outputs(const Tile& tile, int t = 0) {
  for (const Field& field : Pass::fields)
    if (field.role == Role::output && (field.per == Per::row) == per_row)
      memset(tile.memory + field.start + t * field.size, 0, field.size * sizeof(real));
}

static void forward_tile(const Tile& tile) {
  copy_all<Forward, Role::input, false, true>(tile);
  copy_all<Forward, Role::first, false, true>(tile);
  for (i64 first = 0; first < tile.call.steps; first += chunk) {
    const int count = smaller(chunk, tile.call.steps - first);
    copy_all<Forward, Role::checkpoint, true, false>(tile, first);
    copy_all<Forward, Role::input, true, true>(tile, first, count);
    for (int t = 0; t < count; t++)
      if (tile.is_live(first + t)) Forward::advance(tile.memory, t, tile.valid);
      else clear_outputs<Forward, true>(tile, t);
    copy_all<Forward, Role::output, true, false>(tile, first, count);
  }
  copy_all<Forward, Role::last, false, false>(tile);
}

static void keep_states(const Tile& tile, int t) {
  for (const Field& field : Backward::fields)
    if (real* old = tile.memory + field.start + t * field.size; field.role == Role::checkpoint)
      memcpy(old + field.size, old, field.size * sizeof(real));
}

static void backward_tile(const Tile& tile) {
  copy_all<Backward, Role::input, false, true>(tile);
  copy_all<Backward, Role::first, false, true>(tile);
  clear_outputs<Backward, false>(tile);
  for (i64 first = (tile.call.steps - 1) / chunk * chunk; first >= 0; first -= chunk) {
    const int count = smaller(chunk, tile.call.steps - first);
    copy_all<Backward, Role::checkpoint, true, true>(tile, first);
    copy_all<Backward, Role::input, true, true>(tile, first, count);
    for (int t = 0; t < count; t++)
      if (tile.is_live(first + t)) Backward::recompute(tile.memory, t, tile.valid);
      else keep_states(tile, t);
    for (int t = count - 1; t >= 0; t--)
      if (tile.is_live(first + t)) Backward::retreat(tile.memory, t, tile.valid);
      else clear_outputs<Backward, true>(tile, t);
    copy_all<Backward, Role::output, true, false>(tile, first, count);
  }
  copy_all<Backward, Role::output, false, false>(tile);
  copy_all<Backward, Role::last, false, false>(tile);
}

// The tiles that add to the same gradients form a group, which is cut into `splits` runs. A thread takes whole runs.
template <class Pass>
static int run_tiles(const Arguments& call, void (*run)(const Tile&)) {
  Scratch<real> memory(Pass::memory * call.pool.threads);
  if (missing(memory)) return 1;
  constexpr i64 group = tiles_from(apart_axes);
  const i64 runs = call.batch * tiles_from(0, apart_axes) * call.splits;
  in_parallel(call.pool, [&](const Team& team) {
    real* own = memory.data + Pass::memory * team.rank;
    memset(own, 0, Pass::memory * sizeof(real));  // or the spare lanes might hold slow subnormal numbers
    for (i64 at = team.begin(runs); at < team.end(runs); at++) {
      const i64 split = at % call.splits, start = at / call.splits * group;
      for (i64 tile = group * split / call.splits; tile < group * (split + 1) / call.splits; tile++)
        run(Tile(call, own, start + tile, split, team.rank));
    }
  });
  return 0;
}

ENTRY int forward(const Arguments* call) { return run_tiles<Forward>(*call, forward_tile); }
ENTRY int backward(const Arguments* call) { return run_tiles<Backward>(*call, backward_tile); }
