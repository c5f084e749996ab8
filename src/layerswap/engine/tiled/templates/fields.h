// What the generated part of a tiled step builds on: the table of its tensors, and its reductions.
#pragma once

#if defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

enum class Role { input, output, first, last, checkpoint };  // a carry is read first and written last
enum class Per { row, sample, call };

// A tensor, and the array in a thread's memory that holds its part of the tile.
struct Field {
  Role role;
  Per per;
  int type;                       // of its elements: real, Half or BFloat16
  bool summed;                    // several tiles add to the same entries
  bool arriving;                  // it is a gradient, of which each entry must count only once
  bool along_lanes;               // its last axis is the one that the tiles cut up
  i64 width;                      // of one sample's vector
  i64 start, size;                // of the array. One that is per row has a copy for each step of a chunk
  i64 grid_strides[grid_axes + 1];
  i64 extents[tile_axes], strides[tile_axes];
};

template <Reduction op, int count>
struct Partial {
  vec values[count];

  INLINE Partial() {
    UNROLLED for (int i = 0; i < count; i++) values[i] = identity(op);
  }
  INLINE void take(int at, vec term) { values[at] = combine(op, values[at], term); }
  INLINE const vec* joined() {
    for (int i = 1; i < count; i++) take(0, values[i]);
    return values;
  }
  template <int length>
  INLINE void store_rows(real* to) const {
    constexpr int vectors = divide_up(length, lanes), pitch = divide_up(length, pad) * pad;
    UNROLLED for (int i = 0; i < count; i++) store(to + i / vectors * pitch + i % vectors * lanes, values[i]);
  }
};

// Lane i becomes the reduction of rows[i]. That takes three operations for each row, and not log(lanes) times three.
template <Reduction op, int width = lanes / 2>
INLINE vec across_each(vec (&rows)[lanes]) {
  unroll<width>([&](auto i) INLINED {
    vec a = rows[i], b = rows[i + width];
    rows[i] = combine(op, exchange<width, false>(a, b), exchange<width, true>(a, b));
  });
  if constexpr (width > 1) return across_each<op, width / 2>(rows);
  return rows[0];
}

// Reduces each of `count` vectors to a number, in rows of `length`.
template <Reduction op, int count, int length>
INLINE void collapse(const vec* parts, real* to) {
  if constexpr (count == 1) return store(to, across_lanes(op, parts[0]));
  for (int row = 0; row < count / length; row++)
    for (int at = 0; at < length; at += lanes) {
      vec rows[lanes];
      unroll<lanes>([&](auto i) INLINED { rows[i] = length % lanes == 0 || at + i < length ? parts[row * length + at + i] : vec{}; });
      store(to + row * divide_up(length, pad) * pad + at, across_each<op>(rows));
    }
}
