// The instructions that work on each lane's registers alone.
#include <algorithm>
#include <limits>

#include "numbers.h"

namespace {

using std::string;
using s16 = int16_t;
using s32 = int32_t;

template <class Function, class Result, class... Arguments, size_t... i>
void apply(Warp& warp, const Instruction& instruction, u32 active, Result (Function::*)(Arguments...) const, std::index_sequence<i...>) {
  const u64* sources[] = {warp[instruction.operands[1 + i]].lane...};
  Register result, &to = warp[instruction.operands[0]];
  for (int lane = 0; lane < lanes; lane++) result[lane] = to_bits(Function{}(from_bits<Arguments>(sources[i][lane])...));
  if (active == all_lanes) to = result;
  else EACH_LANE(lane, active) to[lane] = result[lane];
}

template <class Function, class Result, class... Arguments>
constexpr auto places(Result (Function::*)(Arguments...) const) { return std::index_sequence_for<Arguments...>{}; }

// The instruction `result, arguments...` from a function whose signature gives their types.
template <class Function>
Operation lanewise(Function) {
  return {[](Warp& warp, const Instruction& instruction, u32 active) {
    apply(warp, instruction, active, &Function::operator(), places(&Function::operator()));
  }};
}

#define DEFINE(name, ...) table[name] = lanewise([] __VA_ARGS__)

template <class T>
void add_comparisons(Table& table, const string& type) {
  DEFINE("setp.eq" + type, (T a, T b) { return a == b; });
  DEFINE("setp.ne" + type, (T a, T b) { return a < b || a > b; });
  DEFINE("setp.lt" + type, (T a, T b) { return a < b; });
  DEFINE("setp.le" + type, (T a, T b) { return a <= b; });
  DEFINE("setp.gt" + type, (T a, T b) { return a > b; });
  DEFINE("setp.ge" + type, (T a, T b) { return a >= b; });
}

template <class T, class Wide>
void add_integer(Table& table, const string& type) {
  static constexpr u32 bits = 8 * sizeof(T);
  add_comparisons<T>(table, type);
  DEFINE("add" + type, (T a, T b) -> T { return a + b; });
  DEFINE("sub" + type, (T a, T b) -> T { return a - b; });
  DEFINE("neg" + type, (T a) -> T { return -a; });
  DEFINE("abs" + type, (T a) -> T { return a < 0 ? -a : a; });
  DEFINE("min" + type, (T a, T b) { return std::min(a, b); });
  DEFINE("max" + type, (T a, T b) { return std::max(a, b); });
  DEFINE("mul.lo" + type, (T a, T b) -> T { return u64(a) * b; });
  DEFINE("mul.hi" + type, (T a, T b) -> T { return Wide(a) * b >> bits; });
  DEFINE("mul.wide" + type, (T a, T b) -> u64 { return Wide(a) * b; });
  DEFINE("mad.lo" + type, (T a, T b, T c) -> T { return u64(a) * b + c; });
  DEFINE("mad.hi" + type, (T a, T b, T c) -> T { return (Wide(a) * b >> bits) + c; });
  DEFINE("mad.wide" + type, (T a, T b, u64 c) -> u64 { return Wide(a) * b + c; });
  DEFINE("div" + type, (T a, T b) -> T { return b ? Wide(a) / b : -1; });
  DEFINE("rem" + type, (T a, T b) -> T { return b ? Wide(a) % b : -1; });
  DEFINE("shl" + type, (T a, u32 by) -> T { return by < bits ? u64(a) << by : 0; });
  DEFINE("shr" + type, (T a, u32 by) -> T { return by < bits ? a >> by : -(a < 0); });
  DEFINE("clz" + type, (T a) -> u32 { return a ? __builtin_clzll(u64(a) << (64 - bits)) : bits; });
  DEFINE("bfe" + type, (T a, u8 from, u8 count) -> T {
    if (!count || from >= bits) return count ? -(a < 0) : 0;
    const u32 end = std::min<u32>(bits, from + count);
    return T(u64(a) << (bits - end)) >> (bits - end + from);
  });
  DEFINE("bfi" + type, (T a, T b, u8 from, u8 count) -> T {
    const u64 field = from < bits ? (count < 64 ? (1ull << count) - 1 : ~0ull) << from : 0;
    return (b & ~field) | (u64(a) << from % 64 & field);
  });
}

template <class T>
void add_float(Table& table, const string& type) {
  add_comparisons<T>(table, type);
  DEFINE("setp.equ" + type, (T a, T b) { return !(a < b || a > b); });
  DEFINE("setp.neu" + type, (T a, T b) { return a != b; });
  DEFINE("setp.ltu" + type, (T a, T b) { return !(a >= b); });
  DEFINE("setp.leu" + type, (T a, T b) { return !(a > b); });
  DEFINE("setp.gtu" + type, (T a, T b) { return !(a <= b); });
  DEFINE("setp.geu" + type, (T a, T b) { return !(a < b); });
  DEFINE("setp.nan" + type, (T a, T b) { return a != a || b != b; });
  DEFINE("setp.num" + type, (T a, T b) { return a == a && b == b; });
  DEFINE("add" + type, (T a, T b) { return a + b; });
  DEFINE("sub" + type, (T a, T b) { return a - b; });
  DEFINE("mul" + type, (T a, T b) { return a * b; });
  DEFINE("div" + type, (T a, T b) { return a / b; });
  DEFINE("fma" + type, (T a, T b, T c) { return std::fma(a, b, c); });
  DEFINE("neg" + type, (T a) { return -a; });
  DEFINE("abs" + type, (T a) { return std::fabs(a); });
  DEFINE("min" + type, (T a, T b) { return a < b || b != b ? a : b; });
  DEFINE("max" + type, (T a, T b) { return a > b || b != b ? a : b; });
  DEFINE("min.NaN" + type, (T a, T b) { return a < b || a != a ? a : b; });
  DEFINE("max.NaN" + type, (T a, T b) { return a > b || a != a ? a : b; });
  DEFINE("copysign" + type, (T sign, T size) { return std::copysign(size, sign); });
  DEFINE("saturate" + type, (T a) -> T { return a > 1 ? 1 : a > 0 ? a : 0; });
  DEFINE("round" + type, (T a) { return std::nearbyint(a); });  // in the instruction's float mode
  // The hardware's approximations are a few units off in the last place. These are closer.
  DEFINE("sqrt" + type, (T a) { return std::sqrt(a); });
  DEFINE("rsqrt" + type, (T a) { return 1 / std::sqrt(a); });
  DEFINE("rcp" + type, (T a) { return 1 / a; });
  DEFINE("ex2" + type, (T a) { return std::exp2(a); });
  DEFINE("lg2" + type, (T a) { return std::log2(a); });
}

template <class To, class From>
To converted(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    using Limits = std::numeric_limits<To>;
    const double wide = value;
    return wide != wide ? 0 : wide <= Limits::min() ? Limits::min() : wide >= Limits::max() ? Limits::max() : To(wide);
  } else if constexpr (std::is_class_v<From>) {
    return To(float(value));
  } else {
    return To(value);
  }
}

template <class Body>
void each_type(Body body) {
  body(int8_t{}, ".s8"), body(s16{}, ".s16"), body(s32{}, ".s32"), body(i64{}, ".s64");
  body(u8{}, ".u8"), body(u16{}, ".u16"), body(u32{}, ".u32"), body(u64{}, ".u64");
  body(Half{}, ".f16"), body(BFloat16{}, ".bf16"), body(float{}, ".f32"), body(double{}, ".f64");
}

template <class To, class From>
void add_conversion(Table& table, const string& types) {
  DEFINE("cvt" + types, (From value) { return converted<To>(value); });
}

// Additions of several words, with the carry flag. `Term` gives what is added to the last operand.
template <bool takes_carry, bool gives_carry, class Term>
Operation carrying(Term) {
  return {[](Warp& warp, const Instruction& instruction, u32 active) {
    auto operand = [&](int at, int lane) -> i64 { return u32(warp[instruction.operands[at]][lane]); };
    const int last = instruction.operands.size() - 1;
    EACH_LANE(lane, active) {
      const i64 carry = takes_carry && warp.carry >> lane & 1;
      const i64 total = Term{}(operand(1, lane), operand(2, lane), operand(last, lane), carry);
      warp[instruction.operands[0]][lane] = u32(total);
      if (gives_carry) warp.carry = (warp.carry & ~(1u << lane)) | u32(total >> 32 & 1) << lane;
    }
  }};
}

template <class Term>
void add_carrying(Table& table, const string& name, const string& half, Term term) {
  table[name + half + ".cc.u32"] = carrying<false, true>(term);
  table[name + "c" + half + ".cc.u32"] = carrying<true, true>(term);
  table[name + "c" + half + ".u32"] = carrying<true, false>(term);
}

}  // namespace

void add_arithmetic(Table& table) {
  add_integer<s16, s32>(table, ".s16"), add_integer<s32, i64>(table, ".s32"), add_integer<i64, __int128>(table, ".s64");
  add_integer<u16, u32>(table, ".u16"), add_integer<u32, u64>(table, ".u32"), add_integer<u64, unsigned __int128>(table, ".u64");
  add_float<float>(table, ".f32"), add_float<double>(table, ".f64");
  each_type([&](auto to, string first) {
    each_type([&](auto from, string second) { add_conversion<decltype(to), decltype(from)>(table, first + second); });
  });
  DEFINE("cvt.rna.tf32.f32", (float a) { return TF32::rounded(a); });
  DEFINE("cvt.f16x2.f32", (float high, float low) { return u32(Half(high).bits) << 16 | Half(low).bits; });
  DEFINE("cvt.bf16x2.f32", (float high, float low) { return u32(BFloat16(high).bits) << 16 | BFloat16(low).bits; });
  // Rounded twice, as the hardware's is, so that code which needs the exact quotient shows it.
  DEFINE("div.full.f32", (float a, float b) -> float {
    return a * bit_cast<double>((bit_cast<u64>(1.0 / b) + (1ull << 28)) & ~((1ull << 29) - 1));
  });

  DEFINE("mov", (u64 a) { return a; });
  DEFINE("selp", (u64 a, u64 b, bool first) { return first ? a : b; });
  DEFINE("and", (u64 a, u64 b) { return a & b; });
  DEFINE("or", (u64 a, u64 b) { return a | b; });
  DEFINE("xor", (u64 a, u64 b) { return a ^ b; });
  DEFINE("not", (u64 a) { return ~a; });
  DEFINE("cvta.local", (u64 a) { return a | local_window; });
  DEFINE("shf.l.wrap.u32", (u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) << by % 32 >> 32; });
  DEFINE("shf.r.wrap.u32", (u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) >> by % 32; });
  DEFINE("shf.l.clamp.u32", (u32 low, u32 high, u32 by) -> u32 { return (u64(high) << 32 | low) << std::min(by, 32u) >> 32; });
  DEFINE("prmt.u32", (u32 low, u32 high, u32 choices) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
      const int8_t byte = (u64(high) << 32 | low) >> 8 * (choices & 7);
      result |= u32(u8(choices & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
  });
  add_carrying(table, "add", "", [](i64 a, i64 b, i64, i64 carry) { return a + b + carry; });
  add_carrying(table, "sub", "", [](i64 a, i64 b, i64, i64 borrow) { return a - b - borrow; });
  add_carrying(table, "mad", ".lo", [](u64 a, u64 b, i64 c, i64 carry) -> i64 { return u32(a * b) + c + carry; });
  add_carrying(table, "mad", ".hi", [](u64 a, u64 b, i64 c, i64 carry) -> i64 { return (a * b >> 32) + c + carry; });
}

const Table& operations() {
  static const Table all = [] {
    Table table = {{"bra", {nullptr, Flow::branch}}, {"ret", {nullptr, Flow::exit}}, {"bar", {nullptr, Flow::barrier}}};
    table["trap"] = {[](Warp&, const Instruction&, u32 active) { if (active) throw Assertion{}; }};
    add_arithmetic(table), add_memory(table), add_collectives(table);
    return table;
  }();
  return all;
}
