// Vectors, from the GCC and Clang extensions, so that one source serves AVX-512, AVX2 and NEON.
//
//   real     what the maths is done in: float or double (defined by the generated header)
//   vec      `lanes` reals
//   mask     the result of comparing two vecs
//   Half, BFloat16   float16 and bfloat16 in memory; `load` and `store` convert them
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <type_traits>
#include <utility>
#if defined(__AVX__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define ENTRY extern "C" __attribute__((visibility("default")))

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, registers = 32;
#elif defined(__AVX__)
constexpr int vector_bytes = 32, registers = 16;
#else
constexpr int vector_bytes = 16, registers = 16;
#endif

using i64 = int64_t;
constexpr bool single = sizeof(real) == 4;
constexpr int lanes = vector_bytes / sizeof(real);
typedef real vec __attribute__((vector_size(vector_bytes)));
typedef uint32_t words __attribute__((vector_size(lanes * 4)));
typedef uint16_t shorts __attribute__((vector_size(lanes * 2)));
using mask = decltype(vec{} < vec{});

struct Half { uint16_t bits; };
struct BFloat16 { uint16_t bits; };

constexpr real infinity = __builtin_inf(), not_a_number = __builtin_nan("");

// Calls body(0) to body(count - 1) with compile-time indices, so that arrays can live in registers.
template <class Body, int... i>
INLINE void unroll_over(Body&& body, std::integer_sequence<int, i...>) {
  (body(std::integral_constant<int, i>{}), ...);
}
template <int count, class Body>
INLINE void unroll(Body&& body) {
  unroll_over(body, std::make_integer_sequence<int, count>{});
}

constexpr i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 larger(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE vec splat(real value) { return value - vec{}; }
INLINE vec lane_of(const vec& values, int at) {  // in every lane, bit for bit
  std::remove_reference_t<decltype(mask{}[0])> bits;
  memcpy(&bits, (const real*)&values + at, sizeof bits);
  return (vec)(mask{} + bits);
}
INLINE vec select(mask where, vec a, vec b) { return where ? a : b; }

template <int... i>
INLINE vec counting(std::integer_sequence<int, i...>) { return vec{real(i)...}; }
INLINE mask first_lanes(int count) { return counting(std::make_integer_sequence<int, lanes>{}) < real(count); }

// Hides a value from the optimiser, which then cannot fuse it into a multiply-add.
INLINE vec exact(vec value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

// The first `count` lanes of a vector V, touching no memory beyond them.
template <class V>
INLINE V read_lanes(const void* from, int count) {
  constexpr int each = sizeof(V) / lanes;
  V value{};
  if (count == lanes) return memcpy(&value, from, sizeof value), value;
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (each == 2) return (V)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  else if constexpr (each == 4) return (V)_mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return (V)_mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX__) && !defined(__AVX512F__)
  if constexpr (each > 2) return (V)_mm256_maskload_ps((const float*)from, (__m256i)first_lanes(count));
#endif
  return memcpy(&value, from, count * each), value;
}

template <class V>
INLINE void write_lanes(void* to, V value, int count) {
  constexpr int each = sizeof(V) / lanes;
  if (count == lanes) return (void)memcpy(to, &value, sizeof value);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (each == 2) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)value);
  else if constexpr (each == 4) return _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)value);
  else return _mm512_mask_storeu_pd(to, (1u << count) - 1, (__m512d)value);
#elif defined(__AVX__) && !defined(__AVX512F__)
  if constexpr (each > 2) return _mm256_maskstore_ps((float*)to, (__m256i)first_lanes(count), (__m256)value);
#endif
  memcpy(to, &value, count * each);
}

template <class T, class V = vec>
INLINE V load(const T* from, int count = lanes) {
  if constexpr (std::is_same_v<T, real>) {
    return read_lanes<V>(from, count);
  } else {
    words bits = __builtin_convertvector(read_lanes<shorts>(from, count), words);
    if constexpr (std::is_same_v<T, BFloat16>) return (V)(bits << 16);
    // Shifted into place, its exponent is 112 too small. No subnormal float is formed, as those may be flushed.
    words size = (bits & 0x7fff) << 13, sign = (bits & 0x8000) << 16;
    words tiny = (words)((V)(size + (113 << 23)) - 0x1p-14f);
    return (V)(sign | (size >= 0x0f800000 ? size | 0x7f800000 : size < (1 << 23) ? tiny : size + (112 << 23)));
  }
}

template <class T, class V>
INLINE void store(T* to, V value, int count = lanes) {
  if constexpr (std::is_same_v<T, real>) {
    write_lanes(to, value, count);
  } else {
    words bits = (words)value, size = bits & 0x7fffffff, rounded;  // to nearest, ties to even
    if constexpr (std::is_same_v<T, BFloat16>) {
      rounded = size > 0x7f800000 ? words{} + 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    } else {
      words normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
      words tiny = (words)(exact((V)size) + 0.5f) - 0x3f000000;  // one unit in the last place of 0.5 is 2^-24
      words huge = size > 0x7f800000 ? words{} + 0x7e00 : words{} + 0x7c00;
      rounded = (size >= 0x47800000 ? huge : size < 0x38800000 ? tiny : normal) | ((bits >> 16) & 0x8000);
    }
    write_lanes(to, __builtin_convertvector(rounded, shorts), count);
  }
}

// A store that bypasses the cache saves reading the line first. It needs an aligned vector, and pays only if
// whole lines are written. It is kept to AMD's CPUs, on which its gain was measured.
#if defined(__SSE4A__) && defined(__AVX__)
constexpr bool can_bypass_cache = true;
INLINE void store_past_cache(void* to, vec value) {
#if defined(__AVX512F__)
  _mm512_stream_ps((float*)to, (__m512)value);
#else
  _mm256_stream_ps((float*)to, (__m256)value);
#endif
}
INLINE void finish_stores_past_cache() { _mm_sfence(); }
#else
constexpr bool can_bypass_cache = false;
INLINE void store_past_cache(void* to, vec value) { memcpy(to, &value, sizeof value); }
INLINE void finish_stores_past_cache() {}
#endif

// Starts to fetch `count` values into the cache of this `level`. The address need not be valid.
template <int count, int level = 1, class T>
INLINE void prefetch(const T* from) {
  unroll<divide_up(count * sizeof(T), 64)>([&](auto i) INLINED { __builtin_prefetch((const char*)from + 64 * i, 0, 4 - level); });
}

// One half of the exchange of blocks of `width` lanes between a and b.
template <int width, bool upper, int... i>
INLINE vec exchange(vec a, vec b, std::integer_sequence<int, i...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((i & width ? lanes + i - width : i) + upper * width)...);
#else
  return __builtin_shuffle(a, b, mask{((i & width ? lanes + i - width : i) + upper * width)...});
#endif
}
template <int width, bool upper>
INLINE vec exchange(vec a, vec b) {
  return exchange<width, upper>(a, b, std::make_integer_sequence<int, lanes>{});
}

template <int width = lanes / 2>
INLINE void transpose(vec (&rows)[lanes]) {
  unroll<lanes>([&](auto i) INLINED {
    if constexpr (!(i & width)) {
      vec a = rows[i], b = rows[i + width];
      rows[i] = exchange<width, false>(a, b);
      rows[i + width] = exchange<width, true>(a, b);
    }
  });
  if constexpr (width > 1) transpose<width / 2>(rows);
}
