// Moving `width` channels between a tensor and a buffer that has one vector of channels for each position.
//
// Channels-last, that is a copy. Contiguous, it is a transposition, which keeps all lanes busy whatever the
// plane's size, the stride and the dilation. `place[p]` is where position p lies in the buffer.
#pragma once
#include "vector.h"

// `pitch` is the distance between channels, or between positions if `interleaved`.
template <bool interleaved, class T>
NOINLINE void gather(const T* from, i64 pitch, int width, i64 positions, vec* to, const int32_t* place) {
  if constexpr (interleaved) {
    for (i64 p = 0; p < positions; p++) {
      __builtin_prefetch(from + (p + 16) * pitch);
      to[place[p]] = load(from + p * pitch, width);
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
NOINLINE void scatter(T* to, i64 pitch, int width, i64 positions, const vec* from, const int32_t* place) {
  if constexpr (interleaved) {
    for (i64 p = 0; p < positions; p++) {
      __builtin_prefetch(to + (p + 16) * pitch, 1);
      store(to + p * pitch, from[place[p]], width);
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
