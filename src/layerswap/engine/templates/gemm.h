// Matrix products of `element`s, summed as `real`s. BLAS libraries are no faster on these shapes, and on CPUs
// that they were not tuned for they are much slower.
//
// A *word* is what one lane multiplies at once: a real, or two bfloat16 that are neighbours along the summed axis.
#pragma once
#include "work.h"

#if defined(__AVX512BF16__) && SINGLE
constexpr int per_word = std::is_same_v<element, BFloat16> ? 2 : 1;
#else
constexpr int per_word = 1;
#endif

// A tile of the result fills three quarters of the registers. A block of rows passes over a slab of the summed
// axis while that stays near.
constexpr int tile_rows = 6, panel_vectors = registers / 8;
constexpr i64 block_rows = 16 * tile_rows, slab = 256;
constexpr i64 staging_pitch = slab + lanes, staging_words = (block_rows + lanes) * staging_pitch;

INLINE void multiply_add(vec& sum, vec a, vec b) {
  if constexpr (per_word == 2) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else sum += a * b;
}

// The words of `count` elements that run along the summed axis.
INLINE vec words_along(const element* from, i64 count) {
  if constexpr (per_word == 1) return load(from, smaller(count, lanes));
  vec found = {};
  if (count >= 2 * lanes) memcpy(&found, from, sizeof found);
  else memcpy(&found, from, count * sizeof(element));
  return found;
}

// Word `k` of `count` columns, whose `depth` rows `row` gives.
template <class Row>
INLINE vec words_across(Row row, i64 k, i64 depth, int count) {
  const vec first = load(row(k * per_word), count);
  if constexpr (per_word == 2)
    return (vec)((words)first >> 16 | (2 * k + 1 < depth ? (words)load(row(2 * k + 1), count) : words{}));
  return first;
}

// Some columns of a matrix, in panels [depth, a few vectors] of words, with zeros past the last column.
struct Packed {
  vec* data;
  i64 depth, width;

  i64 vectors() const { return divide_up(width, lanes); }
  i64 panels() const { return divide_up(vectors(), panel_vectors); }
  i64 first_vector(i64 panel) const { return vectors() * panel / panels(); }

  // Calls body(where the vector's word 0 goes, the vectors in its panel, its column, its lanes).
  template <class Body>
  INLINE void each_vector(Body body) const {
    for (i64 panel = 0; panel < panels(); panel++) {
      const i64 first = first_vector(panel), count = first_vector(panel + 1) - first;
      for (i64 v = first; v < first + count; v++)
        body(data + first * depth + v - first, count, v * lanes, smaller(lanes, width - v * lanes));
    }
  }

  template <class Row>
  NOINLINE void from_rows(Row row, i64 elements) const {
    for (i64 top = 0; top < depth; top += 16)
      each_vector([&](vec* to, i64 pitch, i64 column, int count) INLINED {
        for (i64 k = top; k < smaller(top + 16, depth); k++)
          to[k * pitch] = words_across([&](i64 i) INLINED { return row(i) + column; }, k, elements, count);
      });
  }

  NOINLINE void from_columns(const element* from, i64 stride, i64 elements) const {
    each_vector([&](vec* to, i64 pitch, i64 column, int count) INLINED {
      for (i64 k = 0; k < depth; k += lanes) {
        vec block[lanes];
        for (int i = 0; i < lanes; i++)
          block[i] = i < count ? words_along(from + (column + i) * stride + k * per_word, elements - k * per_word) : vec{};
        transpose(block);
        for (int i = 0; i < smaller(lanes, depth - k); i++) to[(k + i) * pitch] = block[i];
      }
    });
  }
};

// Word k of row i of the left operand is a[i][k * step]. The last vector of the result has `last` lanes.
struct Tile {
  const real* const* a;
  i64 step;
  const vec* panel;
  i64 depth;
  real* const* c;
  i64 column;
  int last;
  bool add;
};

template <int rows, int vectors>
NOINLINE void multiply_tile(const Tile& t) {
  // A small tile takes several steps along the depth at once, to hide the latency of a multiply-add.
  constexpr int cells = rows * vectors, ways = smaller(4, divide_up(8, cells));
  vec sums[ways][cells] = {};
  const real* a[rows];
  unroll<rows>([&](auto i) INLINED { a[i] = t.a[i], prefetch<vectors * lanes>(t.c[i] + t.column); });
  const vec *panel = t.panel, *end = panel + t.depth * vectors;
  const i64 step = t.step;
  i64 k = 0;
  auto advance = [&](vec* into) INLINED {
    prefetch<vectors>(panel + 2048 / vector_bytes);
    vec b[vectors];
    unroll<vectors>([&](auto v) INLINED { b[v] = exact(panel[v]); });  // loaded once, not once a row
    unroll<rows>([&](auto i) INLINED {
      real word;
      memcpy(&word, a[i] + k, sizeof word);
      const vec factor = splat(word);
      unroll<vectors>([&](auto v) INLINED { multiply_add(into[i * vectors + v], factor, b[v]); });
    });
    k += step, panel += vectors;
  };
  while (end - panel >= ways * vectors) unroll<ways>([&](auto way) INLINED { advance(sums[way]); });
  while (ways > 1 && panel < end) advance(sums[0]);
  unroll<(ways - 1) * cells>([&](auto at) INLINED { sums[0][at % cells] += sums[1 + at / cells][at % cells]; });

  const bool add = t.add;
  auto finish = [&](int last) INLINED {
    unroll<rows>([&](auto i) INLINED {
      real* to = t.c[i] + t.column;
      unroll<vectors>([&](auto v) INLINED {
        const int count = v == vectors - 1 ? last : lanes;
        const vec sum = sums[0][i * vectors + v];
        store(to + v * lanes, add ? sum + load(to + v * lanes, count) : sum, count);
      });
    });
  };
  t.last == lanes ? finish(lanes) : finish(t.last);
}

template <int... i>
INLINE void any_tile(int rows, int vectors, const Tile& t, std::integer_sequence<int, i...>) {
  static constexpr void (*shapes[])(const Tile&) = {multiply_tile<i / panel_vectors + 1, i % panel_vectors + 1>...};
  shapes[(rows - 1) * panel_vectors + vectors - 1](t);
}

// c = (c if `add`) + a b, for one block of rows and the words of b from `k` on, of which there are `depth`.
// Going `back` on every other call starts with the panels that are still in cache.
inline void multiply_block(int rows, const real* const* a, i64 step, const Packed& b, i64 k, i64 depth,
                           real* const* c, bool add, bool back) {
  const int tiles = divide_up(rows, tile_rows), panels = b.panels();
  for (int i = 0; i < panels; i++) {
    const int panel = back ? panels - 1 - i : i;
    const i64 first = b.first_vector(panel), end = b.first_vector(panel + 1);
    const int last = smaller(lanes, b.width - (end - 1) * lanes);
    for (int tile = 0, top = 0; tile < tiles; tile++) {
      const int height = rows / tiles + (tile < rows % tiles);
      const Tile t{a + top, step, b.data + first * b.depth + k * (end - first), depth, c + top, first * lanes, last, add};
      any_tile(height, end - first, t, std::make_integer_sequence<int, tile_rows * panel_vectors>{});
      top += height;
    }
  }
}

// Rows of `result` become, or gain, those of `operand` times b, which holds this work's columns.
inline void multiply(const Work& w, const Place& result, const Place& operand, i64 elements, const Packed& b,
                     bool add, bool back, real* staging) {
  const bool in_place = std::is_same_v<element, real> || (per_word == 2 && elements % 2 == 0);
  const real* a[block_rows];
  real* c[block_rows];
  for (i64 top = w.top; top < w.bottom; top += block_rows) {
    const int rows = smaller(block_rows, w.bottom - top);
    for (int i = 0; i < rows; i++) c[i] = result.at<real>(top + i) + w.left;
    for (i64 k = 0; k < b.depth; k += slab) {
      const i64 depth = smaller(slab, b.depth - k);
      for (int i = 0; i < rows; i++) {
        const element* from = operand.at<element>(top + i) + k * per_word;
        a[i] = in_place ? (const real*)from : staging + i * staging_pitch;
        for (i64 j = 0; j < depth && !in_place; j += lanes)
          store(staging + i * staging_pitch + j, words_along(from + j * per_word, elements - (k + j) * per_word));
      }
      multiply_block(rows, a, 1, b, k, depth, c, add || k, back);
    }
  }
}

// This work's part of `result` becomes, or gains, the transpose of `count` rows of `left` times those of `right`.
inline void multiply_outer(const Work& w, real* result, i64 pitch, const Place& left, const Place& right, i64 count,
                           bool add, vec* panels, real* staging) {
  const Packed b{panels, divide_up(count, per_word), w.right - w.left};
  b.from_rows([&](i64 i) INLINED { return right.at<element>(i) + w.left; }, count);
  const real* a[block_rows];
  real* c[block_rows];
  for (i64 top = w.top; top < w.bottom; top += block_rows) {
    const int rows = smaller(block_rows, w.bottom - top);
    for (int i = 0; i < rows; i++) a[i] = staging + i, c[i] = result + (top + i) * pitch + w.left;
    for (i64 k = 0; k == 0 || k < b.depth; k += slab) {
      const i64 depth = smaller(slab, b.depth - k), step = block_rows + lanes;
      for (i64 j = 0; j < depth; j++)
        along<false>(0, rows, [&](i64 i, int lanes_used) INLINED {
          auto row = [&](i64 r) INLINED { return left.at<element>(r) + top + i; };
          store(staging + j * step + i, words_across(row, k + j, count, lanes_used));
        });
      multiply_block(rows, a, step, b, k, depth, c, add || k, false);
    }
  }
}

// With few rows, packing the weights would cost more than the product. These two add it to `result`, and read the
// weights once where they lie. The first repeats a last row or column in place of missing ones.
NOINLINE inline void few_rows_by_dots(const Work& w, const Place& result, const Place& operand, i64 depth,
                                      const element* weights, i64 across) {
  constexpr int tall = 4, wide = panel_vectors;
  for (i64 left = w.left; left < w.right; left += wide)
    for (i64 top = w.top; top < w.bottom; top += tall) {
      vec sums[tall * wide] = {};
      const element *a[tall], *columns[wide];
      unroll<tall>([&](auto i) INLINED { a[i] = operand.at<element>(smaller(top + i, w.bottom - 1)); });
      unroll<wide>([&](auto j) INLINED { columns[j] = weights + smaller(left + j, w.right - 1) * across; });
      along<false>(0, depth, [&](i64 k, int count) INLINED {
        vec b[wide];
        unroll<wide>([&](auto j) INLINED { b[j] = load(columns[j] + k, count); });
        unroll<tall>([&](auto i) INLINED {
          const vec factor = load(a[i] + k, count);
          unroll<wide>([&](auto j) INLINED { sums[i * wide + j] += factor * b[j]; });
        });
      });
      unroll<tall * wide>([&](auto at) INLINED {
        const i64 row = top + at / wide, column = left + at % wide;
        if (row < w.bottom && column < w.right) result.at<real>(row)[column] += across_lanes(sum, sums[at])[0];
      });
    }
}

template <int deep>
NOINLINE void few_rows_by_sums(const Work& w, const Place& result, const Place& operand, i64 k,
                               const element* weights, i64 down) {
  for (i64 row = w.top; row < w.bottom; row++) {
    vec a[deep];
    unroll<deep>([&](auto r) INLINED { a[r] = scalar(operand.at<element>(row) + k + r); });
    real* to = result.at<real>(row);
    along<false>(w.left, w.right, [&](i64 column, int count) INLINED {
      vec total = {};
      unroll<deep>([&](auto r) INLINED { total += a[r] * load(weights + (k + r) * down + column, count); });
      store(to + column, load(to + column, count) + total, count);
    });
  }
}

inline void multiply_few(const Work& w, const Place& result, const Place& operand, i64 depth, const element* weights,
                         i64 down, i64 across, bool add) {
  for (i64 row = w.top; row < w.bottom && !add; row++)
    memset(result.at<real>(row) + w.left, 0, (w.right - w.left) * sizeof(real));
  if (across != 1) return few_rows_by_dots(w, result, operand, depth, weights, across);
  i64 k = 0;
  for (; k + 8 <= depth; k += 8) few_rows_by_sums<8>(w, result, operand, k, weights, down);
  for (; k < depth; k++) few_rows_by_sums<1>(w, result, operand, k, weights, down);
}
