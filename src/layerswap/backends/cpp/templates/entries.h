// `Entries` are a small operand or result, with one value for each channel or row: entry i is at
// data[first + i * stride], and `type` tells whether that is a real, a Half or a BFloat16. Without `data`, each
// is `value`.
#pragma once
#include "vector.h"

#if SINGLE
NOINLINE inline real get_narrow(const Entries& e, i64 at) {
  return (e.type == 1 ? load((const Half*)e.data + at, 1) : load((const BFloat16*)e.data + at, 1))[0];
}

NOINLINE inline void set_narrow(const Entries& e, i64 at, real value) {
  e.type == 1 ? store((Half*)e.data + at, splat(value), 1) : store((BFloat16*)e.data + at, splat(value), 1);
}
#else
inline real get_narrow(const Entries&, i64) { __builtin_unreachable(); }
inline void set_narrow(const Entries&, i64, real) { __builtin_unreachable(); }
#endif

INLINE real get(const Entries& e, i64 index) {
  const i64 at = e.first + index * e.stride;
  return !e.data ? e.value : e.type ? get_narrow(e, at) : ((const real*)e.data)[at];
}

INLINE void set(const Entries& e, i64 index, real value) {
  const i64 at = e.first + index * e.stride;
  if (e.type) set_narrow(e, at, value);
  else ((real*)e.data)[at] = value;
}

NOINLINE inline vec gather(const Entries& e, i64 index, int count) {
  vec found = {};
  for (int lane = 0; lane < count; lane++) found[lane] = get(e, index + lane);
  return found;
}

// `count` entries from `index` on.
INLINE vec get(const Entries& e, i64 index, int count) {
  if (!e.data) return splat(e.value);
  return e.type || e.stride != 1 ? gather(e, index, count) : load((const real*)e.data + e.first + index, count);
}

INLINE void set(const Entries& e, i64 index, vec values, int count) {
  if (!e.type && e.stride == 1) return store((real*)e.data + e.first + index, values, count);
  for (int lane = 0; lane < count; lane++) set(e, index + lane, values[lane]);
}
