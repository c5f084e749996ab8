// What the driver in recurrence.h hands to a stage: some of the rows of a chunk, and some of their columns.
#pragma once
#include "sweep.h"

// Where one vector lies for each row of a chunk. `index` picks what counts: the row, its sample, or a slot.
struct Place {
  char* data;
  i64 pitch;
  const i64* index;

  template <class T>
  INLINE T* at(i64 row) const { return (T*)(data + index[row] * pitch); }
};

struct Work {
  const Place* places;
  i64 top, bottom, left, right;
};

// Calls body(column, count) for each vector of the columns. A `large` body is compiled only once.
template <bool large, class Body>
INLINE void along(i64 left, i64 right, Body body) {
  for (; !large && left + lanes <= right; left += lanes) body(left, lanes);
  for (; left < right; left += lanes) body(left, smaller(lanes, right - left));
}

template <class T>
INLINE vec scalar(const T* from) {
  if constexpr (std::is_floating_point_v<T>) return splat(*from);
  else return splat(load(from, 1)[0]);
}

INLINE void take(Reduction reduction, vec& partial, vec term, int count) {
  const vec next = combine(reduction, partial, term);
  partial = count < lanes ? select(first_lanes(count), next, partial) : next;
}
