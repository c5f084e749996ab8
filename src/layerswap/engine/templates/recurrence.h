// Runs one pass of any recurrence, from tables of its buffers and stages. It is compiled once for each dtype, and
// calls a step's own sweeps through pointers.
//
// The sequence is taken in *chunks* of steps: the stages before the loop on all rows of the chunk, the loop step by
// step, then the stages after it. What lies between them thus stays in cache, and does not grow with the length.
//
// A *crew* of threads owns some samples. Either each thread is a crew, and never waits, or there is a single crew,
// whose members share out each stage and keep their own columns of the weights in their own caches.
#pragma once
#include <initializer_list>
#include "gemm.h"
#include "threads.h"

enum Per { per_row, per_sample, per_call, per_carry, per_step, per_number };

INLINE i64 item_size(bool narrow) { return narrow ? sizeof(element) : sizeof(real); }
INLINE i64 whole_lines(i64 bytes) { return divide_up(bytes, 64) * 64; }

// An odd number of cache lines spreads the rows over the cache.
INLINE i64 scratch_pitch(const Buffer& b) { return (divide_up(b.width * item_size(b.narrow), 64) | 1) * 64; }

NOINLINE inline void convert(char* to, bool to_narrow, const char* from, bool from_narrow, i64 width) {
  along<true>(0, width, [&](i64 at, int count) INLINED {
    const vec value = !from ? vec{} : from_narrow ? load((const element*)from + at, count) : load((const real*)from + at, count);
    to_narrow ? store((element*)to + at, value, count) : store((real*)to + at, value, count);
  });
}

// Hands out parts of one allocation. Without one it only counts.
struct Arena {
  char* data;
  i64 used = 0;

  template <class T>
  T* take(i64 count) {
    used += whole_lines(count * sizeof(T));
    return data ? (T*)(data + used - whole_lines(count * sizeof(T))) : nullptr;
  }
};

// What all threads know of a call.
struct Call : Arguments {
  const char* slots;  // the numbers and the tensors' addresses, 8 bytes each

  char* tensor(i64 slot) const {
    char* found = nullptr;
    if (slot >= 0) memcpy(&found, slots + 8 * slot, sizeof found);
    return found;
  }

  // The first row and the number of rows of the `done`th step taken. There are none before the first or after the last.
  i64 first_row(i64 done) const { return offsets ? offsets[time(done)] : time(done) * batch; }
  i64 live(i64 done) const {
    return done < 0 || done >= steps ? 0 : offsets ? offsets[time(done) + 1] - offsets[time(done)] : batch;
  }
  i64 time(i64 done) const { return reverse ? steps - 1 - done : done; }

  i64 crew_samples() const { return divide_up(batch, crews); }
  i64 chunk_rows() const { return chunk_steps * crew_samples(); }
  i64 sum_size(const Buffer& b) const { return b.width * (b.per == per_sample ? batch : 1); }

  // The scratch that a crew shares for a buffer, and a thread's own for a sum.
  i64 crew_bytes(const Buffer& b) const {
    const i64 rows = b.per == per_carry ? 2 * crew_samples() : b.per == per_step ? crew_samples() : chunk_rows();
    return b.slot < 0 || b.per == per_carry ? rows * scratch_pitch(b) : 0;
  }
  i64 sum_bytes(const Buffer& b) const { return b.summed ? whole_lines(sum_size(b) * sizeof(real)) : 0; }
  i64 outer_bytes(const Outer& o) const { return crews > 1 ? whole_lines(o.height * o.width * sizeof(real)) : 0; }
};

struct Memory {
  char *crews, *sums;
  i64 crew_bytes, sum_bytes;
};

// The threads of a team form a grid, of at most `columns` columns, over a stage's rows and its width.
struct Share {
  Team rows;
  i64 left, right;

  Share() = default;
  Share(const Team& team, i64 columns, i64 width) {
    while (team.size % columns) columns--;
    const Team across{int(team.rank % columns), int(columns), nullptr};
    const i64 vectors = divide_up(width, lanes);
    rows = {int(team.rank / columns), int(team.size / columns), nullptr};
    left = across.begin(vectors) * lanes, right = larger(left, smaller(across.end(vectors) * lanes, width));
  }

  Work of(const Place* places, i64 top, i64 count) const {
    return {places, top + rows.begin(count), top + rows.end(count), left, right};
  }
};

// One thread's part in one crew.
class Worker {
  const Call& call;
  const Team crew, loopers;
  const i64 first, stride, samples;  // the crew's: every stride-th from the first
  char **starts, **outer_sums;
  Place* places;
  Share* shares;
  Packed* weights;
  vec* panels;
  real* staging;
  i64 *row, *sample, *local, *slot, *old_slot, *new_slot;  // for each row of the chunk

 public:
  // Interleaved samples balance a packed batch. Otherwise neighbours stay together, as the prefetchers like.
  Worker(const Call& call, Team crew, i64 index)
      : call(call),
        crew(crew),
        loopers(call.lone_loop ? Team{0, 1, nullptr} : crew),
        first(call.offsets ? index : call.batch * index / call.crews),
        stride(call.offsets ? call.crews : 1),
        samples(call.offsets ? divide_up(call.batch - index, call.crews) : call.batch * (index + 1) / call.crews - first) {}

  void lay_out(Arena& own, char* shared, char* sums) {
    for (i64** table : {&row, &sample, &local, &slot, &old_slot, &new_slot}) *table = own.take<i64>(call.chunk_rows());
    starts = own.take<char*>(call.buffer_count), outer_sums = own.take<char*>(call.outer_count);
    places = own.take<Place>(call.access_count), weights = own.take<Packed>(call.access_count);
    shares = own.take<Share>(call.ends[2]);
    staging = own.take<real>(staging_words);
    for (i64 i = 0; i < call.buffer_count; i++) {
      const Buffer& b = call.buffers[i];
      char* start = b.summed ? sums : call.crew_bytes(b) ? shared : b.per == per_number ? (char*)call.slots + 8 * b.slot : call.tensor(b.slot);
      shared += call.crew_bytes(b), sums += call.sum_bytes(b);
      if (is_absent(b) && (start = own.take<char>(scratch_pitch(b)))) memset(start, 0, scratch_pitch(b));
      if (own.data) starts[i] = start;
    }
    i64 widest = 0;
    for (i64 i = 0; i < call.outer_count; i++) {
      const Share share(crew, call.outers[i].columns, call.outers[i].width);
      widest = larger(widest, share.right - share.left);
      if (own.data) outer_sums[i] = shared;
      shared += call.outer_bytes(call.outers[i]);
    }
    panels = own.take<vec>(divide_up(widest, lanes) * call.chunk_rows());
    for (i64 i = 0; i < call.ends[2]; i++) {
      const Stage& stage = call.stage_list[i];
      const bool in_loop = call.ends[0] <= i && i < call.ends[1];
      const Share share(in_loop ? loopers : crew, stage.columns, stage.width);
      if (own.data) shares[i] = share;
      if (stage.sweep || !call.packs || (in_loop && !loops())) continue;
      for (i64 at = stage.first + 1; at < stage.first + stage.count; at++) {
        Packed packed{nullptr, divide_up(call.accesses[at].depth, per_word), share.right - share.left};
        packed.data = own.take<vec>(packed.vectors() * packed.depth);
        if (own.data) pack(weights[at] = packed, call.accesses[at], share.left);
      }
    }
    for (i64 i = 0; i < call.access_count && own.data; i++) places[i] = locate(call.accesses[i]);
  }

  void run() {
    for (i64 done = 0; done < call.steps; done += call.chunk_steps) {
      const i64 end = smaller(done + call.chunk_steps, call.steps), rows = list_rows(done, end);
      run_stages(0, call.ends[0], 0, rows, crew, false);
      crew.wait();
      for (i64 step = done, top = 0; step < end && loops() && call.ends[0] < call.ends[1]; top += count(step++)) {
        exchange(step, count(step - 1), true);
        run_stages(call.ends[0], call.ends[1], top, count(step), loopers, step % 2);
        exchange(step, count(step + 1), false);
      }
      crew.wait();
      run_stages(call.ends[1], call.ends[2], 0, rows, crew, false);
      if (call.outer_count) crew.wait();
      for (i64 i = 0; i < call.outer_count; i++) {
        const Outer& o = call.outers[i];
        const bool own_sums = call.crews > 1;
        multiply_outer(Share(crew, o.columns, o.width).of(nullptr, 0, o.height),
                       own_sums ? (real*)outer_sums[i] : (real*)call.tensor(o.slot) + o.start, own_sums ? o.width : o.pitch,
                       places[o.first], places[o.first + 1], rows, done > 0, panels, staging);
      }
      if (end < call.steps) crew.wait();
    }
  }

 private:
  bool loops() const { return !call.lone_loop || crew.rank == 0; }

  // A gradient that did not arrive reads as zeros, and a result that nobody wants goes nowhere.
  bool is_absent(const Buffer& b) const {
    return !b.summed && !call.crew_bytes(b) && b.per != per_number && !call.tensor(b.slot);
  }

  i64 count(i64 step) const { return smaller(samples, larger(0, divide_up(call.live(step) - first, stride))); }

  Place locate(const Access& access) const {
    const Buffer& b = call.buffers[access.buffer];
    char* data = starts[access.buffer] + access.start * item_size(b.narrow);
    if (b.per == per_call || b.per == per_number || is_absent(b)) return {data, 0, local};
    if (!call.crew_bytes(b)) return {data, b.width * item_size(b.narrow), b.per == per_row ? row : sample};
    return {data, scratch_pitch(b), b.per == per_row ? local : b.per == per_step ? slot : access.writes ? new_slot : old_slot};
  }

  void pack(const Packed& packed, const Access& term, i64 left) const {
    const element* from = (const element*)call.tensor(term.weights) + term.offset + left * term.across;
    if (term.across != 1) return packed.from_columns(from, term.across, term.depth);
    packed.from_rows([&](i64 k) INLINED { return from + k * term.down; }, term.depth);
  }

  i64 list_rows(i64 begin, i64 end) {
    i64 at = 0;
    for (i64 step = begin; step < end; step++)
      for (i64 i = 0, live = count(step), start = call.first_row(step); i < live; i++, at++) {
        sample[at] = first + i * stride, row[at] = start + sample[at], local[at] = at, slot[at] = i;
        old_slot[at] = step % 2 * samples + i, new_slot[at] = (1 - step % 2) * samples + i;
      }
    return at;
  }

  // Starts the carries of the samples that join at this step, or hands back those of the samples that end with it.
  void exchange(i64 step, i64 others, bool joining) const {
    const i64 changing = count(step) - others;
    if (changing <= 0) return;
    loopers.wait();
    for (i64 at = 0; at < call.buffer_count; at++) {
      const Buffer& b = call.buffers[at];
      char* outside = b.per == per_carry ? call.tensor(joining ? b.slot : b.final) : nullptr;
      if (b.per != per_carry || !(joining || outside)) continue;
      const bool narrow = joining ? b.initial_narrow : b.final_narrow;
      for (i64 i = others + loopers.begin(changing); i < others + loopers.end(changing); i++) {
        char* carry = starts[at] + ((step + !joining) % 2 * samples + i) * scratch_pitch(b);
        char* given = outside ? outside + (first + i * stride) * b.width * item_size(narrow) : nullptr;
        joining ? convert(carry, b.narrow, given, narrow, b.width) : convert(given, narrow, carry, b.narrow, b.width);
      }
    }
    loopers.wait();
  }

  void run_stages(i64 begin, i64 end, i64 top, i64 rows, const Team& team, bool back) const {
    for (i64 i = begin; i < end; i++) {
      const Stage& stage = call.stage_list[i];
      if (stage.waits) team.wait();
      const Work work = shares[i].of(places + stage.first, top, rows);
      if (work.top == work.bottom || work.left == work.right) continue;
      if (stage.sweep) ((void (*)(const Work&))stage.sweep)(work);
      for (i64 j = 1; j < stage.count && !stage.sweep; j++) {
        const Access& term = call.accesses[stage.first + j];
        if (call.packs) multiply(work, work.places[0], work.places[j], term.depth, weights[stage.first + j], j > 1, back, staging);
        else multiply_few(work, work.places[0], work.places[j], term.depth, (const element*)call.tensor(term.weights) + term.offset, term.down, term.across, j > 1);
      }
    }
  }
};

// to[i] is the sum of from[i] in `copies` places that lie `gap` bytes apart.
NOINLINE inline void add_up(real* to, const char* from, i64 copies, i64 gap, i64 begin, i64 end) {
  along<false>(begin, end, [&](i64 at, int count) INLINED {
    vec total = {};
    for (i64 copy = 0; copy < copies; copy++) total += load((const real*)(from + copy * gap) + at, count);
    store(to + at, total, count);
  });
}

inline void gather_sums(const Call& call, const Memory& memory, const Team& team) {
  const char *sums = memory.sums, *shared = memory.crews;
  for (i64 i = 0; i < call.buffer_count; i++) {
    const Buffer& b = call.buffers[i];
    if (real* to = b.summed ? (real*)call.tensor(b.slot) : nullptr)
      add_up(to, sums, team.size, memory.sum_bytes, team.begin(call.sum_size(b)), team.end(call.sum_size(b)));
    sums += call.sum_bytes(b), shared += call.crew_bytes(b);
  }
  for (i64 i = 0; i < call.outer_count && call.crews > 1; shared += call.outer_bytes(call.outers[i++])) {
    const Outer& o = call.outers[i];
    for (i64 row = team.begin(o.height); row < team.end(o.height); row++)
      add_up((real*)call.tensor(o.slot) + o.start + row * o.pitch, shared + row * o.width * sizeof(real), call.crews,
             memory.crew_bytes, 0, o.width);
  }
}

ENTRY int run(const char* packed) {
  Call call;
  memcpy(static_cast<Arguments*>(&call), packed, sizeof(Arguments));
  call.slots = packed + sizeof(Arguments);
  Memory memory{};
  for (i64 i = 0; i < call.buffer_count; i++)
    memory.crew_bytes += call.crew_bytes(call.buffers[i]), memory.sum_bytes += call.sum_bytes(call.buffers[i]);
  for (i64 i = 0; i < call.outer_count; i++) memory.crew_bytes += call.outer_bytes(call.outers[i]);
  Scratch<char> shared(call.crews * memory.crew_bytes + call.pool.threads * memory.sum_bytes + 1);
  if (missing(shared)) return 1;
  memory.crews = shared.data, memory.sums = shared.data + call.crews * memory.crew_bytes;

  int failed = 0;
  in_parallel(call.pool, [&](Team team) {
    char* sums = memory.sums + team.rank * memory.sum_bytes;
    memset(sums, 0, memory.sum_bytes);
    const Team crew = call.crews > 1 ? Team{0, 1, nullptr} : team;
    // OpenMP may grant fewer threads than there are crews.
    for (i64 index = call.crews > 1 ? team.rank : 0; index < call.crews; index += team.size) {
      Worker worker(call, crew, index);
      Arena counting{nullptr};
      worker.lay_out(counting, memory.crews, sums);
      Scratch<char> own(counting.used);
      if (missing(own)) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
      crew.wait();
      if (__atomic_load_n(&failed, __ATOMIC_RELAXED)) break;
      Arena arena{own.data};
      worker.lay_out(arena, memory.crews + index * memory.crew_bytes, sums);
      worker.run();
    }
    team.wait();
    gather_sums(call, memory, team);
  });
  return failed;
}
