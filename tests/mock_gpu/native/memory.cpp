// Loads, stores, atomics and asynchronous copies. An address is its operand plus the instruction's immediate.
#include "numbers.h"

namespace {

enum class Space { global, shared, local, generic };

template <Space space>
u8* unshared(Warp& warp, int lane, u64 address, int bytes) {
  const bool local = space == Space::local || (space == Space::generic && address & local_window);
  return local ? warp.local_at(lane, address & ~local_window, bytes) : warp.global_at(address, bytes);
}

// address, values...
template <Space space, class T>
void load(Warp& warp, const Instruction& instruction, u32 active) {
  const int count = instruction.operands.size() - 1, bytes = count * sizeof(T);
  EACH_LANE(lane, active) {
    const u64 address = warp[instruction.operands[0]][lane] + instruction.immediate;
    auto* from = (const T*)(space == Space::shared ? warp.read_shared(address, bytes) : unshared<space>(warp, lane, address, bytes));
    for (int i = 0; i < count; i++) warp[instruction.operands[1 + i]][lane] = from[i];
  }
}

template <Space space, class T>
void store(Warp& warp, const Instruction& instruction, u32 active) {
  const int count = instruction.operands.size() - 1, bytes = count * sizeof(T);
  EACH_LANE(lane, active) {
    const u64 address = warp[instruction.operands[0]][lane] + instruction.immediate;
    T values[8];
    for (int i = 0; i < count; i++) values[i] = warp[instruction.operands[1 + i]][lane];
    if (space == Space::shared) warp.write_shared(address, values, bytes);
    else memcpy(unshared<space>(warp, lane, address, bytes), values, bytes);
  }
}

// address, old value, argument
template <class T, class Update>
Operation atomic(Update) {
  return {[](Warp& warp, const Instruction& instruction, u32 active) {
    EACH_LANE(lane, active) {
      T& value = *(T*)warp.global_at(warp[instruction.operands[0]][lane] + instruction.immediate, sizeof(T));
      const T old = value;
      value = Update{}(old, from_bits<T>(warp[instruction.operands[2]][lane]));
      warp[instruction.operands[1]][lane] = to_bits(old);
    }
    warp.poll();
  }};
}

template <class T>
void add_type(Table& table, const std::string& type) {
  table["ld.global" + type] = {load<Space::global, T>}, table["st.global" + type] = {store<Space::global, T>};
  table["ld.shared" + type] = {load<Space::shared, T>}, table["st.shared" + type] = {store<Space::shared, T>};
  table["ld.local" + type] = {load<Space::local, T>}, table["st.local" + type] = {store<Space::local, T>};
  table["ld" + type] = {load<Space::generic, T>}, table["st" + type] = {store<Space::generic, T>};
  table["ld.global.acquire" + type] = {[](Warp& warp, const Instruction& instruction, u32 active) {
    load<Space::global, T>(warp, instruction, active), warp.poll();
  }};
  table["atom.global.add" + type] = atomic<T>([](T a, T b) { return a + b; });
  table["atom.global.or" + type] = atomic<T>([](T a, T b) { return a | b; });
}

// to, from, bytes, bytes that are read. The destination holds NaN until the copy is waited for.
void start_copy(Warp& warp, const Instruction& instruction, u32 active) {
  const u64 poison[2] = {~0ull, ~0ull};
  EACH_LANE(lane, active) {
    auto operand = [&](int at) { return warp[instruction.operands[at]][lane]; };
    Warp::AsyncCopy copy{u32(operand(0)), u32(operand(2)), warp.groups};
    if (u32 read = operand(3)) memcpy(copy.data, warp.global_at(operand(1), copy.bytes), read);
    warp.write_shared(copy.to, poison, copy.bytes);
    warp.copies.push_back(copy);
  }
}

void await_copies(Warp& warp, const Instruction& instruction, u32) {
  const u32 may_be_pending = warp[instruction.operands[0]][0];
  auto copy = warp.copies.begin();
  for (; copy != warp.copies.end() && copy->group + may_be_pending < warp.groups; copy++)
    warp.write_shared(copy->to, copy->data, copy->bytes);
  warp.copies.erase(warp.copies.begin(), copy);
}

}  // namespace

void add_memory(Table& table) {
  table["atom.global.add.f32"] = atomic<float>([](float a, float b) { return a + b; });
  add_type<u8>(table, ".u8"), add_type<u16>(table, ".u16"), add_type<u32>(table, ".u32"), add_type<u64>(table, ".u64");
  add_type<int8_t>(table, ".s8"), add_type<int16_t>(table, ".s16"), add_type<int32_t>(table, ".s32");
  add_type<i64>(table, ".s64");
  table["cp.async"] = {start_copy};
  table["cp.async.commit_group"] = {[](Warp& warp, const Instruction&, u32) { warp.groups++; }, Flow::converged};
  table["cp.async.wait_group"] = {await_copies, Flow::converged};
}
