// The IR's functions on vectors. In float, the common ones are series good to a few units in the last
// place; the rest, and all of them in double, go lane by lane to the C library.
#pragma once
#include "vector.h"

#define BY_LANE(name, x)                                                                        \
  for (int i = 0; i < lanes; i++) x[i] = single ? __builtin_##name##f(x[i]) : __builtin_##name(x[i]); \
  return x

INLINE vec v_abs(vec x) { return (vec)((mask)x & ~(mask)splat(-0.0)); }
INLINE vec with_sign(vec size, vec of) { return (vec)((mask)size | ((mask)of & (mask)splat(-0.0))); }
INLINE vec v_max(vec a, vec b) { return select(a != a, a, select(a > b, a, b)); }
INLINE vec v_min(vec a, vec b) { return select(a != a, a, select(a < b, a, b)); }

// NaN passes through these two. With the bound hidden, compilers make each a single instruction.
INLINE vec at_least(vec x, real low) {
  const vec bound = exact(splat(low));
  return bound > x ? bound : x;
}
INLINE vec at_most(vec x, real high) {
  const vec bound = exact(splat(high));
  return bound < x ? bound : x;
}

INLINE vec v_round(vec x) {
  constexpr real whole = single ? 0x1p23 : 0x1p52;  // from here on there are only whole numbers
  return select(v_abs(x) < whole, with_sign((v_abs(x) + whole) - whole, x), x);
}

INLINE vec v_floor(vec x) {
  vec nearest = v_round(x);
  return select(nearest > x, nearest - 1, nearest);
}

INLINE vec v_sqrt(vec x) {
#if defined(__AVX512F__)
  return single ? (vec)_mm512_sqrt_ps((__m512)x) : (vec)_mm512_sqrt_pd((__m512d)x);
#elif defined(__AVX__)
  return single ? (vec)_mm256_sqrt_ps((__m256)x) : (vec)_mm256_sqrt_pd((__m256d)x);
#else
  BY_LANE(sqrt, x);
#endif
}

INLINE vec v_rsqrt(vec x) { return 1 / v_sqrt(x); }
inline vec v_sin(vec x) { BY_LANE(sin, x); }
inline vec v_cos(vec x) { BY_LANE(cos, x); }
inline vec v_atan(vec x) { BY_LANE(atan, x); }

inline vec v_pow(vec x, vec y) {
  for (int i = 0; i < lanes; i++) x[i] = single ? __builtin_powf(x[i], y[i]) : __builtin_pow(x[i], y[i]);
  return x;
}

#if SINGLE

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
INLINE vec polynomial(vec x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(first);
  else return polynomial(x, rest...) * x + real(first);
}

constexpr float rounder = 0x1.8p23f + 127;  // adding it leaves a whole number, biased, in the last bits

// Splits e^x into 2^n (1 + fraction), for |x| < 128. `scale` is 2^n for n from -126 to 128.
INLINE vec exp_parts(vec x, vec& n, vec& scale) {
  const vec rounded = exact(x * 1.44269504f + rounder);
  n = rounded - rounder, scale = (vec)((words)rounded << 23);
  vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact times n
  return polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040) * (r * r) + r;
}

INLINE vec times_power_of_two(vec x, vec n) {
#if defined(__AVX512F__)
  return _mm512_scalef_ps(x, n);
#else
  words whole = (words)(n + (0x1p23f + 254)) & 0x3ff, half = whole >> 1;  // two factors reach the subnormals
  return exact(x * (vec)(half << 23)) * (vec)((whole - half) << 23);
#endif
}

INLINE vec v_exp(vec x) {
  vec n, scale, fraction = exp_parts(at_most(at_least(x, -110), 90), n, scale);
  return times_power_of_two(fraction + 1, n);
}

INLINE vec expm1_within_range(vec x) {
  vec n, scale, fraction = exp_parts(x, n, scale);
  return fraction * scale + (scale - 1);
}

INLINE vec v_expm1(vec x) { return select(x > 20, v_exp(x), expm1_within_range(at_least(x, -20))); }

INLINE vec v_sigmoid(vec x) {
  vec n, scale, fraction = exp_parts(at_most(at_least(-x, -30), 89), n, scale);
  return 1 / ((fraction + 1) * scale + 1);
}

INLINE vec v_tanh(vec x) {
  vec excess = expm1_within_range(at_most(2 * v_abs(x), 20));
  return with_sign(excess / (excess + 2), x);
}

INLINE vec v_log(vec x) {
  mask tiny = x < 0x1p-126f;
  words bits = (words)select(tiny, x * 0x1p24f, x) + (0x3f800000 - 0x3f3504f3);  // mantissa in [√½, √2)
  vec n = __builtin_convertvector((mask)(bits >> 23), vec) - select(tiny, splat(151), splat(127));
  vec m = (vec)((bits & 0x7fffff) + 0x3f3504f3), s = (m - 1) / (m + 1);
  vec result = s * polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9) + n * 0.693147181f;
  return select(x > 0, select(x < infinity, result, x), select(x == 0, splat(-infinity), splat(not_a_number)));
}

INLINE vec v_log1p(vec x) {
  vec sum = exact(x) + 1;  // the ratio below undoes this rounding
  return select((sum == 1) | (x == infinity), x, v_log(sum) * (x / (sum - 1)));
}

INLINE vec v_erf(vec x) {
  vec size = v_abs(x), square = x * x, t = 1 / (size * 0.3275911f + 1);
  vec near = x * 1.12837917f * polynomial(square, 1., -1. / 3, 1. / 10, -1. / 42, 1. / 216, -1. / 1320, 1. / 9360);
  // Abramowitz and Stegun, 7.1.26
  vec tail = t * polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429);
  vec n, scale, fraction = exp_parts(-at_most(square, 30), n, scale);
  return select(size < 0.6f, near, with_sign(1 - tail * (fraction * scale + scale), x));
}

#else

inline vec v_exp(vec x) { BY_LANE(exp, x); }
inline vec v_expm1(vec x) { BY_LANE(expm1, x); }
inline vec v_tanh(vec x) { BY_LANE(tanh, x); }
inline vec v_log(vec x) { BY_LANE(log, x); }
inline vec v_log1p(vec x) { BY_LANE(log1p, x); }
inline vec v_erf(vec x) { BY_LANE(erf, x); }
inline vec v_sigmoid(vec x) { return 1 / (1 + v_exp(-x)); }

#endif
