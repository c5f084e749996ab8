// Schedules blocks and warps as unkindly as CUDA allows: in random order, each as far ahead as it can get.
#include "machine.h"

#include <immintrin.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>

namespace {

std::mt19937 shuffler(1);
constexpr u32 default_float_mode = 0x1f80, several_warps = 0xff;

std::vector<u64> shuffled(u64 count) {
  std::vector<u64> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void check_access(const char* space, u64 address, int bytes, bool inside) {
  if (address % bytes) throw Fault{"misaligned access of " + std::to_string(bytes) + " bytes to " + space + " memory"};
  if (!inside) throw Fault{std::string("out-of-bounds access to ") + space + " memory"};
}

}  // namespace

struct Block {
  const Launch& launch;
  std::vector<Warp> warps;
  std::vector<u8> shared;
  // For each byte of shared memory: `phase << 8 | warp` of its last access. A barrier starts a new phase.
  std::vector<u32> written, read;
  u32 phase = 1;
  Range last_tensor{};
  u64 instructions = 0;
  bool polled = false;

  Block(const Launch& launch, std::vector<Register>& constants)
      : launch(launch), warps(launch.threads / lanes), written(launch.shared_bytes), read(launch.shared_bytes) {
    for (int index = 0; index < (int)warps.size(); index++) {
      warps[index] = {this, constants.data(), index, (int)constants.size()};
      warps[index].registers.resize(launch.program->registers);
      warps[index].local.resize(launch.program->local_bytes * lanes);
    }
  }

  void start(u64 number) {
    const u32* grid = launch.grid;
    shared.assign(launch.shared_bytes, 0xff);  // NaN in every float type
    phase++, instructions = 0;
    for (Warp& warp : warps) {
      warp.alive = all_lanes;
      warp.copies.clear();
      for (u64 lane = 0; lane < lanes; lane++) {
        // In the order of SPECIAL in assemble.py.
        const u64 special[] = {warp.index * lanes + lane, lane, launch.threads, number % grid[0],
                               number / grid[0] % grid[1], number / grid[0] / grid[1], grid[0], grid[1], grid[2]};
        for (u64 i = 0; i < std::size(special); i++) warp.registers[i][lane] = special[i];
        warp.pc[lane] = 0;
      }
    }
  }

  // Runs each warp up to the next barrier. False once all have exited.
  bool run_phase() {
    bool alive = false;
    for (u64 index : shuffled(warps.size())) run(warps[index]), alive |= warps[index].alive != 0;
    phase++;
    return alive;
  }

  // Lanes that have branched apart take turns, the one furthest behind first, until they meet again.
  void run(Warp& warp) {
    u32 waiting = 0;
    while (warp.alive) {
      if (!(warp.alive & ~waiting)) throw Fault{"the lanes of a warp wait at different barriers or shuffles"};
      int pc = INT32_MAX;
      u32 active = 0;
      EACH_LANE(lane, warp.alive & ~waiting) pc = std::min(pc, warp.pc[lane]);
      EACH_LANE(lane, warp.alive) active |= u32(warp.pc[lane] == pc) << lane;

      const bool together = active == warp.alive;
      const Instruction* now = &launch.program->code[pc];
      if (together) {
        while (now->operation.flow <= Flow::converged) step(warp, *now++, active);
        waiting = 0;
      } else if (now->operation.flow == Flow::converged || now->operation.flow == Flow::barrier) {
        waiting |= active;
        continue;
      }
      const u32 taken = guarded(warp, *now, active);
      EACH_LANE(lane, active) warp.pc[lane] = now - launch.program->code.data() + 1;
      switch (now->operation.flow) {
        case Flow::branch: EACH_LANE(lane, taken) warp.pc[lane] = now->immediate; break;
        case Flow::exit: warp.alive &= ~taken, waiting = 0; break;
        case Flow::barrier: return;
        default: step(warp, *now, active);
      }
    }
  }

  static u32 guarded(Warp& warp, const Instruction& instruction, u32 active) {
    if (instruction.guard < 0) return active;
    Register& guard = warp[instruction.guard];
    u32 set = 0;
    for (int lane = 0; lane < lanes; lane++) set |= u32(guard[lane] & 1) << lane;
    return active & (instruction.negated ? ~set : set);
  }

  void step(Warp& warp, const Instruction& instruction, u32 active) {
    instructions++;
    if (!(active = guarded(warp, instruction, active))) return;
    if (instruction.float_mode) _mm_setcsr(default_float_mode | instruction.float_mode);
    try {
      instruction.operation.handler(warp, instruction, active);
    } catch (Fault& fault) {
      throw Fault{fault.what + ", at line " + std::to_string(instruction.line) + " of its PTX"};
    }
    if (instruction.float_mode) _mm_setcsr(default_float_mode);
  }
};

u8* Warp::global_at(u64 address, int bytes) {
  auto holds = [&](const Range& range) { return range.begin <= address && address + bytes <= range.end; };
  if (!holds(block->last_tensor))
    for (const Range& range : block->launch.tensors)
      if (holds(range)) block->last_tensor = range;
  check_access("global", address, bytes, holds(block->last_tensor));
  return (u8*)address;
}

u8* Warp::local_at(int lane, u64 address, int bytes) {
  const u64 size = local.size() / lanes;
  check_access("local", address, bytes, address < size && address + bytes <= size);
  return &local[lane * size + address];
}

const u8* Warp::read_shared(u32 address, int bytes) {
  check_access("shared", address, bytes, u64(address) + bytes <= block->shared.size());
  const u32 phase = block->phase, mine = phase << 8 | index;
  u32 *written = &block->written[address], *read = &block->read[address], race = 0;
  for (int i = 0; i < bytes; i++) {
    race |= (written[i] >> 8 == phase) & (written[i] != mine);
    read[i] = (read[i] >> 8 == phase) & (read[i] != mine) ? mine | several_warps : mine;
  }
  if (race) throw Fault{"race in shared memory: a read of what another warp wrote, with no barrier between"};
  return &block->shared[address];
}

void Warp::write_shared(u32 address, const void* data, int bytes) {
  check_access("shared", address, bytes, u64(address) + bytes <= block->shared.size());
  const u32 phase = block->phase, mine = phase << 8 | index;
  auto by_another = [&](u32 access) { return access >> 8 == phase && access != mine; };
  for (int i = 0; i < bytes; i++) {
    const u8 value = ((const u8*)data)[i];
    // Warps that hold copies of one value all store it.
    if (by_another(block->read[address + i]) || (by_another(block->written[address + i]) && block->shared[address + i] != value))
      throw Fault{"race in shared memory: a write over what another warp used, with no barrier between"};
    block->written[address + i] = mine, block->shared[address + i] = value;
  }
}

void Warp::poll() { block->polled = true; }

u64 execute(const Launch& launch) {
  struct FloatMode {
    const u32 callers = _mm_getcsr();
    FloatMode() { _mm_setcsr(default_float_mode); }
    ~FloatMode() { _mm_setcsr(callers); }
  } float_mode;

  std::vector<Register> constants(launch.program->constants.size());
  for (u64 i = 0; i < constants.size(); i++)
    std::fill_n(constants[i].lane, lanes, i < launch.parameters.size() ? launch.parameters[i] : launch.program->constants[i]);

  std::vector<u64> queued = shuffled(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]);
  std::vector<std::unique_ptr<Block>> resident;
  auto start = [&](Block& block) { block.start(queued.back()), queued.pop_back(); };
  do start(*resident.emplace_back(new Block(launch, constants)));
  while (launch.concurrent && !queued.empty());

  u64 longest = 0;
  while (!resident.empty()) {
    const u64 turn = shuffler() % resident.size();
    Block& block = *resident[turn];
    bool alive = true;
    for (block.polled = false; alive && !block.polled;) alive = block.run_phase();
    if (alive) continue;
    longest = std::max(longest, block.instructions);
    if (queued.empty()) resident.erase(resident.begin() + turn);
    else start(block);
  }
  return longest;
}
