// Products with a matrix that is packed once and used many times.
#pragma once
#include "sweep.h"
#include "threads.h"

// A tile of the result, `tile_rows` by `panel_vectors`, fills three quarters of the registers.
constexpr int panel_vectors = registers / 8, panel_width = panel_vectors * lanes, tile_rows = 6;

// A matrix [depth, width] as panels [depth, panel_width], with zeros past its last column.
struct Packed {
  vec* data;
  i64 depth, width;

  i64 panels() const { return divide_up(width, panel_width); }
  i64 vectors() const { return panels() * depth * panel_vectors; }

  // Packs this thread's panels from `from`, which is [depth, width], or [width, depth] if `transposed`.
  NOINLINE void fill(const real* from, bool transposed, const Team& team) const {
    for (i64 panel = team.begin(panels()); panel < team.end(panels()); panel++) {
      vec* to = data + panel * depth * panel_vectors;
      for (i64 k = 0; k < depth; k += lanes)
        for (int v = 0; v < panel_vectors; v++) {
          const i64 column = panel * panel_width + v * lanes;
          const int deep = smaller(lanes, depth - k), wide = smaller(lanes, width - column);
          vec block[lanes];
          for (int i = 0; i < lanes; i++)
            if (transposed) block[i] = i < wide ? load(from + (column + i) * depth + k, deep) : vec{};
            else block[i] = i < deep && wide > 0 ? load(from + (k + i) * width + column, wide) : vec{};
          if (transposed) transpose(block);
          for (int i = 0; i < deep; i++) to[(k + i) * panel_vectors + v] = block[i];
        }
    }
  }
};

struct Rows {
  real* data;
  i64 pitch;
};

template <int rows>
NOINLINE void multiply_tile(Rows a, const vec* panel, i64 depth, Rows c, i64 width, bool add) {
  // Few rows take several steps along the depth at once, to hide the latency of a multiply-add.
  constexpr int cells = rows * panel_vectors, ways = divide_up(8, cells);
  vec tile[ways][cells] = {};
  unroll<rows>([&](auto i) INLINED { prefetch<panel_width>(c.data + i * c.pitch); });
  i64 k = 0;
  auto step = [&](vec* sums) INLINED {
    prefetch<panel_vectors>(panel + 2048 / vector_bytes);
    vec b[panel_vectors];
    unroll<panel_vectors>([&](auto v) INLINED { b[v] = exact(panel[v]); });  // loaded once, not once a row
    unroll<rows>([&](auto i) INLINED {
      vec factor = splat(a.data[i * a.pitch + k]);
      unroll<panel_vectors>([&](auto v) INLINED { sums[i * panel_vectors + v] += factor * b[v]; });
    });
    k++, panel += panel_vectors;
  };
  while (k + ways <= depth) unroll<ways>([&](auto way) INLINED { step(tile[way]); });
  while (ways > 1 && k < depth) step(tile[0]);
  unroll<(ways - 1) * cells>([&](auto at) INLINED { tile[0][at % cells] += tile[1 + at / cells][at % cells]; });

  if (width >= panel_width)
    return unroll<cells>([&](auto at) INLINED {
      constexpr int column = at % panel_vectors * lanes;
      real* to = c.data + at / panel_vectors * c.pitch + column;
      store(to, add ? tile[0][at] + load(to) : tile[0][at]);
    });
  vec result[rows][panel_vectors];
  unroll<cells>([&](auto at) INLINED { result[at / panel_vectors][at % panel_vectors] = tile[0][at]; });
  for (int v = 0; v < panel_vectors && v * lanes < width; v++) {
    const int count = smaller(lanes, width - v * lanes);
    for (int i = 0; i < rows; i++) {
      real* to = c.data + i * c.pitch + v * lanes;
      store(to, add ? result[i][v] + load(to, count) : result[i][v], count);
    }
  }
}

constexpr i64 slab = 256;  // this much of a panel's depth stays near while all rows pass over it

// One slab of one panel. `a` starts at the slab's depth `k`; `c` starts at column 0.
NOINLINE inline void multiply_slab(i64 rows, Rows a, const Packed& b, i64 panel, i64 k, Rows c, bool add) {
  const i64 tiles = divide_up(rows, tile_rows), left = panel * panel_width;
  const vec* part = b.data + (panel * b.depth + k) * panel_vectors;
  for (i64 tile = 0; tile < tiles; tile++) {
    const i64 top = rows * tile / tiles, height = rows * (tile + 1) / tiles - top;
    unroll<tile_rows>([&](auto i) INLINED {
      if (height == i + 1)
        multiply_tile<i + 1>({a.data + top * a.pitch, a.pitch}, part, smaller(slab, b.depth - k),
                             {c.data + top * c.pitch + left, c.pitch}, b.width - left, add);
    });
  }
}

// c = (c if `add`) + a b, over this thread's panels. Going `back` on every other call starts with
// the panels that are still in cache.
inline void multiply(i64 rows, Rows a, const Packed& b, Rows c, bool add, const Team& team, bool back) {
  const i64 begin = team.begin(b.panels()), end = team.end(b.panels());
  for (i64 i = begin; i < end; i++)
    for (i64 k = 0; k < b.depth; k += slab)
      multiply_slab(rows, {a.data + k, a.pitch}, b, back ? begin + end - 1 - i : i, k, c, add || k);
}

// to[height, deep] = from[deep, height], transposed.
NOINLINE inline void turn(const real* from, i64 pitch, i64 height, i64 deep, Rows to) {
  for (i64 k = 0; k < deep; k += lanes)
    for (i64 top = 0; top < height; top += lanes) {
      const int tall = smaller(lanes, height - top), wide = smaller(lanes, deep - k);
      vec block[lanes];
      for (int i = 0; i < lanes; i++) {
        __builtin_prefetch(from + (k + i + lanes) * pitch + top);
        block[i] = i < wide ? load(from + (k + i) * pitch + top, tall) : vec{};
      }
      transpose(block);
      for (int i = 0; i < tall; i++) store(to.data + (top + i) * to.pitch + k, block[i]);
    }
}

// With few rows, packing b would cost more than the product. These read it once where it lies, for the columns
// from `begin` to `end`, and repeat a last row or column in place of missing ones.
NOINLINE inline void few_rows_by_dots(const Product& p, i64 begin, i64 end) {
  constexpr int tall = 4, wide = panel_vectors;
  for (i64 left = begin; left < end; left += wide)
    for (i64 top = 0; top < p.rows; top += tall) {
      vec sums[tall * wide] = {};
      auto step = [&](i64 k, int count) INLINED {
        vec b[wide];
        unroll<wide>([&](auto j) INLINED { b[j] = load(p.b + smaller(left + j, end - 1) * p.depth + k, count); });
        unroll<tall>([&](auto i) INLINED {
          const vec a = load(p.a + smaller(top + i, p.rows - 1) * p.depth + k, count);
          unroll<wide>([&](auto j) INLINED { sums[i * wide + j] += a * b[j]; });
        });
      };
      i64 k = 0;
      for (; k + lanes <= p.depth; k += lanes) step(k, lanes);
      if (k < p.depth) step(k, p.depth - k);
      unroll<tall * wide>([&](auto at) INLINED {
        const i64 row = top + at / wide, column = left + at % wide;
        if (row < p.rows && column < end) p.c[row * p.width + column] += across_lanes(sum, sums[at])[0];
      });
    }
}

template <int deep>
INLINE void few_rows_by_sums(const Product& p, i64 k, i64 begin, i64 end) {
  auto step = [&](i64 column, int count) INLINED {
    vec b[deep];
    unroll<deep>([&](auto r) INLINED { b[r] = load(p.b + (k + r) * p.width + column, count); });
    for (i64 row = 0; row < p.rows; row++) {
      vec total = {};
      unroll<deep>([&](auto r) INLINED { total += splat(p.a[row * p.depth + k + r]) * b[r]; });
      store(p.c + row * p.width + column, load(p.c + row * p.width + column, count) + total, count);
    }
  };
  for (; begin + lanes <= end; begin += lanes) step(begin, lanes);
  if (begin < end) step(begin, end - begin);
}

inline void few_rows(const Product& p, const Team& team) {
  const i64 vectors = divide_up(p.width, lanes);
  const i64 begin = team.begin(vectors) * lanes, end = smaller(team.end(vectors) * lanes, p.width);
  for (i64 row = 0; row < p.rows && !p.add; row++)
    for (i64 column = begin; column < end; column++) p.c[row * p.width + column] = 0;
  if (p.b_transposed) return few_rows_by_dots(p, begin, end);
  i64 k = 0;
  for (; k + 8 <= p.depth; k += 8) few_rows_by_sums<8>(p, k, begin, end);
  for (; k < p.depth; k++) few_rows_by_sums<1>(p, k, begin, end);
}

// A whole product, for the caller's work outside the recurrence. BLAS libraries are no faster on these shapes,
// and on CPUs that they were not tuned for they are much slower.
ENTRY int product(const void* packed) {
  constexpr i64 height = 16 * tile_rows, pitch = slab + lanes;  // an odd pitch spreads rows over the cache
  Product p;
  memcpy(&p, packed, sizeof p);
  if (p.rows < 16 && !p.a_transposed) return in_parallel(p.pool, [&](Team team) { few_rows(p, team); }), 0;
  Packed b{nullptr, p.depth, p.width};
  Scratch<vec> panels(b.vectors());
  Scratch<real> blocks(p.a_transposed * p.pool.threads * height * pitch);
  if (missing(panels, blocks)) return 1;
  b.data = panels.data;
  in_parallel(p.pool, [&](Team team) {
    b.fill(p.b, p.b_transposed, team);
    team.wait();
    for (i64 top = team.begin(p.rows); top < team.end(p.rows); top += height)
      for (i64 k = 0; k < p.depth; k += slab) {
        const i64 rows = smaller(height, team.end(p.rows) - top);
        Rows a{(real*)p.a + top * p.depth + k, p.depth};
        if (p.a_transposed) {
          a = {blocks.data + team.rank * height * pitch, pitch};
          turn(p.a + k * p.rows + top, p.rows, rows, smaller(slab, p.depth - k), a);
        }
        for (i64 panel = 0; panel < b.panels(); panel++)
          multiply_slab(rows, a, b, panel, k, {p.c + top * p.width, p.width}, p.add || k > 0);
      }
  });
  return 0;
}
