// The product of a few rows with a matrix that is packed once and used at every step.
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
NOINLINE void multiply_tile(Rows a, const vec* panel, i64 depth, Rows c, i64 width, bool add, const real* bias) {
  vec tile[rows][panel_vectors] = {};
  for (int i = 0; i < rows; i++)
    for (int v = 0; v < panel_vectors; v++) __builtin_prefetch(c.data + i * c.pitch + v * lanes, 1);
  for (i64 k = 0; k < depth; k++, panel += panel_vectors) {
    unroll<panel_vectors * vector_bytes / 64>([&](auto line) INLINED {
      __builtin_prefetch((const char*)panel + 2048 + 64 * line);
    });
    vec b[panel_vectors];
    unroll<panel_vectors>([&](auto v) INLINED { b[v] = exact(panel[v]); });  // loaded once, not once a row
    unroll<rows>([&](auto i) INLINED {
      vec factor = splat(a.data[i * a.pitch + k]);
      unroll<panel_vectors>([&](auto v) INLINED { tile[i][v] += factor * b[v]; });
    });
  }
  vec result[rows][panel_vectors];
  unroll<rows * panel_vectors>([&](auto at) INLINED {
    result[at / panel_vectors][at % panel_vectors] = tile[at / panel_vectors][at % panel_vectors];
  });
  for (int v = 0; v < panel_vectors && v * lanes < width; v++) {
    const int count = smaller(lanes, width - v * lanes);
    const vec offset = bias ? load(bias + v * lanes, count) : vec{};
    for (int i = 0; i < rows; i++) {
      real* to = c.data + i * c.pitch + v * lanes;
      store(to, result[i][v] + (add ? load(to, count) + offset : offset), count);
    }
  }
}

// c = (c if `add`) + a b + bias, over this thread's panels.
NOINLINE inline void multiply(i64 rows, Rows a, const Packed& b, Rows c, bool add, const real* bias, const Team& team) {
  constexpr i64 slab = 256;  // this much of a panel stays near while all rows pass over it
  const i64 tiles = divide_up(rows, tile_rows);
  for (i64 panel = team.begin(b.panels()); panel < team.end(b.panels()); panel++)
    for (i64 k = 0; k < b.depth; k += slab)
      for (i64 tile = 0; tile < tiles; tile++) {
        const i64 top = rows * tile / tiles, height = rows * (tile + 1) / tiles - top, left = panel * panel_width;
        unroll<tile_rows>([&](auto i) INLINED {
          if (height == i + 1)
            multiply_tile<i + 1>({a.data + top * a.pitch + k, a.pitch}, b.data + (panel * b.depth + k) * panel_vectors,
                                 smaller(slab, b.depth - k), {c.data + top * c.pitch + left, c.pitch}, b.width - left,
                                 add || k, bias && !k ? bias + left : nullptr);
        });
      }
}
