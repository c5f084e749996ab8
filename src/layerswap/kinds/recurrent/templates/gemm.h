// Products with a matrix that is packed once and used many times.
#pragma once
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

// A whole product, for the caller's work outside the recurrence. BLAS libraries are no faster on these shapes,
// and on CPUs that they were not tuned for they are much slower.
ENTRY int product(const void* packed) {
  constexpr i64 height = 16 * tile_rows, pitch = slab + lanes;  // an odd pitch spreads rows over the cache
  Product p;
  memcpy(&p, packed, sizeof p);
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
          multiply_slab(rows, a, b, panel, k, {p.c + top * p.width, p.width}, k > 0);
      }
  });
  return 0;
}
