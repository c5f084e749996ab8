// The machine that runs PTX: warps of 32 lanes in blocks, with every memory access checked.
#pragma once
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int lanes = 32;
constexpr u32 all_lanes = ~0u;
constexpr u64 local_window = 1ull << 60;  // marks a generic address that points into local memory

// What a GPU would trap on, or silently get wrong.
struct Fault {
  std::string what;
};

struct Assertion {};  // one that the kernel itself makes has failed

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, u32 active);

enum class Flow { plain, converged, branch, barrier, exit };  // `converged` waits for all of the warp's lanes

struct Operation {
  Handler handler;
  Flow flow = Flow::plain;
};

// By name, as assemble.py spells them.
const std::map<std::string, Operation>& operations();

struct Instruction {
  Operation operation;
  int guard, negated;  // the register that predicates it, or -1
  int float_mode;      // bits for the host's MXCSR: rounding, and flushing subnormals
  int line;
  i64 immediate;  // an address's offset, or a branch's target
  std::vector<int> operands;
};

// Operands below `constants.size()` are constants, of which the first are the kernel's parameters. The others are
// registers, of which the first are the special ones.
struct Program {
  std::vector<Instruction> code;
  std::vector<u64> constants;
  std::vector<int> parameter_bytes;
  int registers, local_bytes;
};

struct Range {
  u64 begin, end;
};

struct Launch {
  const Program* program;
  u32 grid[3], threads, shared_bytes;
  bool concurrent;  // all blocks are resident at once
  std::vector<u64> parameters;
  std::vector<Range> tensors;  // all the global memory that it may touch
};

struct Register {
  alignas(64) u64 lane[lanes];
  u64& operator[](int index) { return lane[index]; }
};

struct Block;

struct Warp {
  struct AsyncCopy {
    u32 to, bytes, group;
    u8 data[16];
  };

  Block* block;
  Register* constants;
  int index, constant_count;
  std::vector<Register> registers;
  std::vector<u8> local;
  std::vector<AsyncCopy> copies;
  u32 groups = 0;  // of copies, committed so far
  u32 alive = all_lanes, carry = 0;
  int pc[lanes] = {};

  Register& operator[](int id) { return id < constant_count ? constants[id] : registers[id - constant_count]; }

  u8* global_at(u64 address, int bytes);
  u8* local_at(int lane, u64 address, int bytes);
  const u8* read_shared(u32 address, int bytes);
  void write_shared(u32 address, const void* data, int bytes);
  void poll();  // lets other blocks run, since this one may be waiting for them
};

// Runs a launch to its end, or throws a Fault. Returns the instructions of its longest block.
u64 execute(const Launch& launch);

template <class To, class From>
To bit_cast(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

#define EACH_LANE(lane, mask) for (u32 left = mask, lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)
