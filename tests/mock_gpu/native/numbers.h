// PTX's types, as they lie in the low bits of a register.
#pragma once
#include <cmath>
#include <type_traits>

#include "machine.h"

struct Half {
  u16 bits;
  Half() = default;
  Half(double value) : bits(bit_cast<u16>(_Float16(value))) {}
  operator float() const { return bit_cast<_Float16>(bits); }
};

struct BFloat16 {
  u16 bits;
  BFloat16() = default;
  BFloat16(float value) {
    const u32 wide = bit_cast<u32>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(u32(bits) << 16); }
};

// Tensor cores ignore the last 13 bits of a float.
struct TF32 {
  u32 bits;
  operator float() const { return bit_cast<float>(bits & ~0x1fffu); }
  static TF32 rounded(float value) { return {std::isfinite(value) ? (bit_cast<u32>(value) + 0x1000) & ~0x1fffu : bit_cast<u32>(value)}; }
};

template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) return bits & 1;
  else if constexpr (std::is_integral_v<T>) return T(bits);
  else if constexpr (sizeof(T) == 4) return bit_cast<T>(u32(bits));
  else return bit_cast<T>(bits);
}

template <class T>
u64 to_bits(T value) {
  if constexpr (std::is_integral_v<T>) return u64(value);  // a signed value fills a wider register
  else if constexpr (sizeof(T) == 4) return bit_cast<u32>(value);
  else return bit_cast<u64>(value);
}

using Table = std::map<std::string, Operation>;
void add_arithmetic(Table&), add_memory(Table&), add_collectives(Table&);
