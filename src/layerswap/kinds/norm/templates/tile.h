// What the sweeps of both layouts share. Outside the elements, lanes run along the channels.
//
// The generated header defines `element` (the type in memory), `has_rows` (as a layer norm does),
// `inputs`, `input_stream[]`, `x_input`,
// `is_table[]` (a given slot of shape [N, C]), `is_copy[]` (a forward's result that only keeps a buffer for the
// backward), and `Forward` and `Backward`. Those have an `output_stream[]`, and mark the slots that have a value
// `per_sample` of a chunk, or are reduced `per_group`.
#pragma once
#include "entries.h"
#include "sweep.h"
#include "threads.h"

// As `Stream` in maths.py. A `dense_real` is dense, and not of the type `element`.
enum Stream { dense, side, shared, dense_real };

// Tables of reductions are [reductions, chunks, C] and [reductions, N, C], and results [chunks, C].
struct Arguments : NormArguments {
  i64 chunks, columns;  // vectors of channels in the widest tile
};

// The samples from `begin` to `end`, which are chunk `index`, in `count` channels from `first` on.
struct Tile {
  i64 index, begin, end, first, count;

  i64 columns() const { return divide_up(count, lanes); }
  int width(i64 column) const { return smaller(lanes, count - column * lanes); }
};

// That of the tile's first channel.
template <class Pass>
INLINE real* reduction_address(const Arguments& a, int slot, const Tile& tile, i64 sample) {
  const bool late = slot >= Forward::slots;
  const i64 f = slot - (late ? Forward::slots : Forward::given);
  const Reductions& table = late ? a.later : a.saved;
  return tile.first + (Pass::per_sample[slot] ? table.of_sample + (f * a.samples + sample) * a.channels
                                              : table.of_chunk + (f * a.chunks + tile.index) * a.channels);
}

// Reads the first `count` slots.
template <class Pass, int count>
INLINE void read_slots(const Arguments& a, vec* slot, const Tile& tile, i64 sample, i64 column) {
  const int width = tile.width(column);
  slot[0] = splat((tile.end - tile.begin) * a.group);
  slot[1] = splat(a.positions);
  unroll<count - 2>([&](auto i) INLINED {
    if constexpr (i + 2 < Forward::given)
      slot[i + 2] = get(a.given[i], is_table[i] * sample * a.channels + tile.first + column * lanes, width);
    else
      slot[i + 2] = load(reduction_address<Pass>(a, i + 2, tile, sample) + column * lanes, width);
  });
}

// What one thread keeps for one vector of channels.
template <class Pass>
struct Column {
  Array<Pass::most_uniforms> u;
  Array<Pass::slots - Pass::given> partial;
  Array<Pass::slots - Pass::given, Total> total;

  template <class Sweep>
  INLINE void prepare(const Arguments& a, const Tile& tile, i64 sample, i64 column) {
    vec slot[Pass::slots];
    read_slots<Pass, Sweep::first>(a, slot, tile, sample, column);
    Sweep::prepare(slot, u);
  }

  // Writes the reductions of one sample, and starts them again.
  template <class Sweep>
  INLINE void end_sample(const Arguments& a, const Tile& tile, i64 sample, i64 column) {
    unroll<Sweep::reductions>([&](auto f) INLINED {
      if constexpr (Pass::per_sample[Sweep::first + f]) {
        real* to = reduction_address<Pass>(a, Sweep::first + f, tile, sample);
        store(to + column * lanes, total[f].value(), tile.width(column));
        total[f].start(Sweep::reduction[f]);
      }
    });
  }
};

// Moves short sums into totals, and starts them again.
template <class Sweep>
INLINE void hand_over(Total* total, vec* partial) {
  unroll<Sweep::reductions>([&](auto f) INLINED { total[f].take(Sweep::reduction[f], partial[f]); });
  start_terms<Sweep>(partial);
}

// Where an element lies in each sort of stream.
struct Place {
  i64 dense, side, shared;

  INLINE Place operator+(i64 count) const { return {dense + count, side + count, shared + count}; }
  INLINE i64 in(Stream stream) const { return stream == ::side ? side : stream == ::shared ? shared : dense; }
};

template <Stream stream>
using TypeOf = std::conditional_t<stream == dense, element, real>;

constexpr bool is_dense(Stream stream) { return stream == dense || stream == dense_real; }

constexpr bool may_bypass_cache = can_bypass_cache && std::is_same_v<element, real>;

// The inputs and outputs. A sweep copies them, so that its stores cannot be taken to change them.
template <class Pass>
struct Streams {
  Array<inputs, const void*> in;
  Array<Pass::stores, void*> out;
  bool past_cache;  // whether dense stores bypass it

  INLINE explicit Streams(const Arguments& a) {
    unroll<inputs>([&](auto i) INLINED { in[i] = a.streams[i]; });
    unroll<Pass::stores>([&](auto i) INLINED { out[i] = a.outputs[i].data; });
    // That needs rows of whole lines. Threads that cooperate on a plane split it anywhere.
    uintptr_t offsets = (channels_last ? a.channels : a.positions) * sizeof(real);
    for (int i = 0; i < Pass::stores; i++) offsets |= is_dense(Stream(Pass::output_stream[i])) ? uintptr_t(out[i]) : 0;
    past_cache = may_bypass_cache && a.bypasses_cache && offsets % 64 == 0 && (channels_last || !a.cooperate);
  }

  // `count` lanes of elements. Reductions and sums leave out the lanes that `counted` does not mark.
  template <class Sweep>
  INLINE void step(const vec* u, vec* partial, Place at, int count, const mask* counted = {}) const {
    Array<inputs> value;
    Array<Sweep::reductions> term;
    Array<Sweep::stores> stored;
    unroll<inputs>([&](auto i) INLINED {
      constexpr Stream stream = Stream(input_stream[i]);
      const auto* from = (const TypeOf<stream>*)in[i] + at.in(stream);
      if constexpr (Sweep::reads[i]) value[i] = channels_last && !is_dense(stream) ? splat(*(const real*)from) : load(from, count);
    });
    Sweep::element(u, value, term, stored);
    take_terms<Sweep>(partial, term, counted);
    unroll<Sweep::stores>([&](auto i) INLINED {
      constexpr Stream stream = Stream(Pass::output_stream[i]);
      auto* to = (TypeOf<stream>*)out[i] + at.in(stream);
      if (may_bypass_cache && is_dense(stream) && past_cache) store_past_cache(to, stored[i]);
      else if constexpr (is_dense(stream)) store(to, stored[i], count);
      else if constexpr (channels_last) *to += across_lanes(sum, select(first_lanes(count), stored[i], vec{}))[0];
      else store(to, load(to, count) + (counted ? select(*counted, stored[i], vec{}) : stored[i]), count);
    });
  }

  // Starts to fetch what the sweeps from `first` to `last` read and write.
  template <int first, int last, int count, int level = 1>
  INLINE void prefetch(i64 at) const {
    bool stores = false;
    unroll<inputs>([&](auto i) INLINED {
      constexpr Stream stream = Stream(input_stream[i]);
      bool reads = false;
      unroll<last - first + 1>([&](auto s) INLINED { reads |= SweepOf<Pass, first + s>::reads[i]; });
      if (reads && is_dense(stream)) ::prefetch<count, level>((const TypeOf<stream>*)in[i] + at);
    });
    unroll<last - first + 1>([&](auto s) INLINED { stores |= SweepOf<Pass, first + s>::stores > 0; });
    unroll<Pass::stores>([&](auto i) INLINED {
      constexpr Stream stream = Stream(Pass::output_stream[i]);
      if (stores && is_dense(stream) && !(may_bypass_cache && past_cache)) ::prefetch<count, level>((const TypeOf<stream>*)out[i] + at);
    });
  }
};

// The gradients of streams that all channels share. Each thread adds to a copy of its own. That of a `shared`
// one moves on to a second copy every `block` channels, so that its error does not grow with their number.
template <class Pass>
struct Sums {
  static constexpr i64 block = 256;
  const Arguments& a;
  const i64 per_thread;
  const Scratch<real> memory;

  explicit Sums(const Arguments& a) : a(a), per_thread(offset(Pass::stores)), memory(a.pool.threads * per_thread) {}

  i64 length(int i) const {
    const int stream = Pass::output_stream[i];
    return stream == side ? a.samples * a.positions : stream == shared ? a.positions : 0;
  }

  i64 padded(int i) const { return divide_up(length(i), 16) * 16; }

  i64 offset(int end) const {
    i64 total = 0;
    for (int i = 0; i < end; i++) total += padded(i) * (1 + (Pass::output_stream[i] == shared));
    return total;
  }

  real* own(int rank, int i) const { return memory.data + rank * per_thread + offset(i); }

  void start(int rank, Streams<Pass>& streams) const {
    if (per_thread) memset(own(rank, 0), 0, per_thread * sizeof(real));
    for (int i = 0; i < Pass::stores; i++)
      if (length(i)) streams.out[i] = own(rank, i);
  }

  void hand_over(int rank) const {
    for (int i = 0; i < Pass::stores; i++) {
      if (Pass::output_stream[i] != shared) continue;
      real *recent = own(rank, i), *earlier = recent + padded(i);
      for (i64 at = 0; at < length(i); at += lanes)
        store(earlier + at, load(earlier + at) + load(recent + at)), store(recent + at, vec{});
    }
  }

  void finish(const Team& team) const {
    if (!per_thread) return;
    hand_over(team.rank);
    team.wait();
    for (int i = 0; i < Pass::stores; i++) {
      const i64 vectors = a.outputs[i].data ? divide_up(length(i), lanes) : 0;
      const real* first = own(0, i) + padded(i) * (Pass::output_stream[i] == shared);
      for (i64 at = team.begin(vectors) * lanes; at < team.end(vectors) * lanes; at += lanes) {
        vec total = {};
        for (int rank = 0; rank < team.size; rank++) total += load(first + rank * per_thread + at);
        set(a.outputs[i], at, total, smaller(lanes, length(i) - at));
      }
    }
  }
};
