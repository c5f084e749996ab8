// Moving `width` channels between a tensor and buffers that have one vector of channels for each position.
//
// Channels-last, that is a copy. Contiguous, it is a transposition, which keeps all lanes busy whatever the
// plane's size, the stride and the dilation. `place[p]` is where position p lies in the buffer.
#pragma once
#include "vector.h"

// `pitch` is the distance between channels, or between positions if `interleaved`. Only then may the channels
// fill several buffers, which lie `apart`.
template <bool interleaved, class T>
NOINLINE void gather(const T* from, i64 pitch, int width, i64 positions, vec* to, const int32_t* place, i64 apart) {
  if constexpr (interleaved) {
    for (i64 p = 0; p < positions; p++, from += pitch) {
      vec* buffer = to + place[p];
      int c = 0;
      for (; c + lanes <= width; c += lanes, buffer += apart) {
        __builtin_prefetch(from + 6 * pitch + c);
        *buffer = load(from + c);
      }
      if (c < width) *buffer = load(from + c, width - c);
    }
  } else {
    auto block = [&](i64 p, int count) INLINED {
      vec rows[lanes];
      const T* row = from + p;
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
    i64 p = 0;
    for (; p + lanes <= positions; p += lanes) block(p, lanes);
    if (p < positions) block(p, positions - p);
  }
}

template <bool interleaved, class T>
NOINLINE void scatter(T* to, i64 pitch, int width, i64 positions, const vec* from, const int32_t* place, i64 apart) {
  if constexpr (interleaved) {
    for (i64 p = 0; p < positions; p++, to += pitch) {
      const vec* buffer = from + place[p];
      int c = 0;
      for (; c + lanes <= width; c += lanes, buffer += apart) {
        __builtin_prefetch(to + 6 * pitch + c, 1);
        store(to + c, *buffer);
      }
      if (c < width) store(to + c, *buffer, width - c);
    }
  } else {
    auto block = [&](i64 p, int count) INLINED {
      vec rows[lanes];
      unroll<lanes>([&](auto i) INLINED { rows[i] = from[place[p + smaller(i, count - 1)]]; });
      transpose(rows);
      unroll<lanes>([&](auto i) INLINED {
        __builtin_prefetch(to + i * pitch + p + 4 * lanes, 1);
        if (i < width) store(to + i * pitch + p, rows[i], count);
      });
    };
    i64 p = 0;
    for (; p + lanes <= positions; p += lanes) block(p, lanes);
    if (p < positions) block(p, positions - p);
  }
}

// Fetches what a later gather or scatter will touch, a few cache lines at a time, while the maths runs.
struct Lookahead {
  const char *line = nullptr, *end = nullptr;
  i64 runs = 0, length = 0, pitch = 0, pace = 0;

  Lookahead() = default;

  // The arguments are those of gather, and the number of outputs over which to spread the work.
  template <class T>
  Lookahead(bool interleaved, const T* start, i64 apart, i64 width, i64 positions, i64 outputs)
      : runs(interleaved ? positions : width), length((interleaved ? width : positions) * sizeof(T)), pitch(apart * sizeof(T)) {
    if (length == pitch) length *= runs, runs = 1;
    line = (const char*)start, end = line + length;
    runs = length > 0 ? runs : 0;
    pace = (runs * divide_up(length, 64) + outputs / 2) / outputs;
  }

  INLINE void advance(int outputs) {
    for (i64 left = pace * outputs; left > 0 && runs > 0;) {
      for (; left > 0 && line < end; left--, line += 64) __builtin_prefetch(line, 0, 2);
      if (line >= end) end += pitch, line = end - length, runs--;
    }
  }
};
