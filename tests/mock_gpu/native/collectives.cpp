// The instructions in which a warp's lanes work together: shuffles, and those of the tensor cores.
//
// In a matrix fragment, lane 4 g + t holds entries of row g, at columns that t picks.
#include "numbers.h"

namespace {

// result, value, lane or distance, segment mask and clamp
template <class Source>
Operation shuffle(Source) {
  return {[](Warp& warp, const Instruction& instruction, u32) {
    Register values = warp[instruction.operands[1]];
    for (int lane = 0; lane < lanes; lane++) {
      const int by = warp[instruction.operands[2]][lane] & 31, control = warp[instruction.operands[3]][lane];
      const int segment = control >> 8 & 31, bound = (lane & segment) | (control & 31 & ~segment);
      warp[instruction.operands[0]][lane] = values[Source{}(lane, by, segment, bound)];
    }
  }, Flow::converged};
}

// address, one register for each 8 × 8 matrix of 16-bit entries. Lanes 8 m to 8 m + 7 give the rows of matrix m.
template <bool stores, bool transposed>
void move_matrices(Warp& warp, const Instruction& instruction, u32) {
  Register addresses = warp[instruction.operands[0]];
  for (u64 m = 0; m + 1 < instruction.operands.size(); m++) {
    u16 matrix[8][8];
    auto entry = [&](int lane, int half) -> u16& {
      return transposed ? matrix[lane % 4 * 2 + half][lane / 4] : matrix[lane / 4][lane % 4 * 2 + half];
    };
    auto row = [&](int r) { return addresses[8 * m + r] + instruction.immediate; };
    Register& values = warp[instruction.operands[1 + m]];
    if (stores) {
      for (int lane = 0; lane < lanes; lane++) entry(lane, 0) = values[lane], entry(lane, 1) = values[lane] >> 16;
      for (int r = 0; r < 8; r++) warp.write_shared(row(r), matrix[r], 16);
    } else {
      for (int r = 0; r < 8; r++) memcpy(matrix[r], warp.read_shared(row(r), 16), 16);
      for (int lane = 0; lane < lanes; lane++) values[lane] = entry(lane, 0) | u32(entry(lane, 1)) << 16;
    }
  }
}

using Rows = double (*)[16];  // an operand of a product, with the summed axis last

template <class T>
constexpr int per_register = sizeof(T) == 2 ? 2 : 1;

// `count` registers hold `bands` bands of eight rows, first all bands and then the next stretch of the summed axis.
template <class T>
void unpack(Warp& warp, const int* registers, int count, int bands, Rows to) {
  for (int i = 0; i < count; i++)
    for (int lane = 0; lane < lanes; lane++)
      for (int e = 0; e < per_register<T>; e++)
        to[i % bands * 8 + lane / 4][(i / bands * 4 + lane % 4) * per_register<T> + e] = from_bits<T>(warp[registers[i]][lane] >> 16 * e);
}

// d = c + a b. Each 8 columns of `bands` bands take two registers a band.
template <class Sum>
void accumulate(Warp& warp, const int* d, const int* c, int count, int bands, Rows a, Rows b, int depth) {
  for (int i = 0; i < count; i++)
    for (int lane = 0; lane < lanes; lane++) {
      const double *row = a[i / 2 % bands * 8 + lane / 4], *column = b[i / (2 * bands) * 8 + lane % 4 * 2 + i % 2];
      double sum = c ? from_bits<Sum>(warp[c[i]][lane]) : 0;
      for (int k = 0; k < depth; k++) sum += row[k] * column[k];
      warp[d[i]][lane] = to_bits(Sum(sum));
    }
}

// d..., a..., b..., c...
template <class T, class Sum, int rows, int depth>
void mma(Warp& warp, const Instruction& instruction, u32) {
  constexpr int bands = rows / 8, of_d = 2 * bands, of_b = depth / 4 / per_register<T>, of_a = bands * of_b;
  const int* d = instruction.operands.data();
  double a[16][16], b[8][16];
  unpack<T>(warp, d + of_d, of_a, bands, a);
  unpack<T>(warp, d + of_d + of_a, of_b, 1, b);
  accumulate<Sum>(warp, d, d + of_d + of_a + of_b, of_d, bands, a, b, depth);
}

// Rows of the matrix in shared memory that a descriptor names. See "Matrix Descriptor Format" in the PTX manual.
template <class T>
void read_described(Warp& warp, u64 descriptor, bool transposed, int first, int count, Rows to) {
  constexpr u32 size = sizeof(T);
  auto field = [&](int at) { return u32(descriptor >> at & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  const u32 width = mode ? 256 >> mode : 16;  // bytes in a swizzled row
  for (int row = first; row < first + count; row++)
    for (u32 k = 0; k < 32 / size; k++) {
      const u32 along = (transposed ? row : k) * size, across = transposed ? k : row;
      const bool swapped = transposed && !mode;
      u32 at = start + along % width + across % 8 * width;
      at += along / width * (swapped ? stride : leading) + across / 8 * (swapped ? leading : stride);
      at ^= (at >> 7 & (width / 16 - 1)) << 4;
      to[row - first][k] = *(const T*)warp.read_shared(at, size);
    }
}

// d..., a's descriptor or four registers, b's descriptor, whether to add to d, and whether a and b are transposed.
// The immediate is the width of d. Each of four warps computes 16 rows, at once and not asynchronously.
template <class T>
void wgmma(Warp& warp, const Instruction& instruction, u32) {
  const int width = instruction.immediate, *d = instruction.operands.data(), *of_a = d + width / 2;
  const int* rest = d + instruction.operands.size() - 4;
  double a[16][16], b[256][16];
  if (rest - of_a == 4) unpack<T>(warp, of_a, 4, 2, a);
  else read_described<T>(warp, warp[*of_a][0], warp[rest[2]][0], warp.index % 4 * 16, 16, a);
  read_described<T>(warp, warp[rest[0]][0], warp[rest[3]][0], 0, width, b);
  accumulate<float>(warp, d, warp[rest[1]][0] & 1 ? d : nullptr, width / 2, 2, a, b, 32 / sizeof(T));
}

}  // namespace

void add_collectives(Table& table) {
  table["shfl.bfly.u32"] = shuffle([](int lane, int by, int, int bound) { return (lane ^ by) <= bound ? lane ^ by : lane; });
  table["shfl.up.u32"] = shuffle([](int lane, int by, int, int bound) { return lane - by >= bound ? lane - by : lane; });
  table["shfl.idx.u32"] = shuffle([](int lane, int by, int segment, int bound) {
    const int source = (lane & segment) | (by & ~segment);
    return source <= bound ? source : lane;
  });
  const std::pair<const char*, Handler> converged[] = {
      {"bar.warp", [](Warp&, const Instruction&, u32) {}},
      {"ldmatrix", move_matrices<false, false>},
      {"ldmatrix.trans", move_matrices<false, true>},
      {"stmatrix", move_matrices<true, false>},
      {"stmatrix.trans", move_matrices<true, true>},
      {"mma.m16n8k8.f32.f16.f16.f32", mma<Half, float, 16, 8>},
      {"mma.m16n8k16.f32.f16.f16.f32", mma<Half, float, 16, 16>},
      {"mma.m16n8k16.f32.bf16.bf16.f32", mma<BFloat16, float, 16, 16>},
      {"mma.m16n8k8.f32.tf32.tf32.f32", mma<TF32, float, 16, 8>},
      {"mma.m8n8k4.f64.f64.f64.f64", mma<double, double, 8, 4>},
      {"mma.m16n8k16.f64.f64.f64.f64", mma<double, double, 16, 16>},
      {"wgmma.f32.f16.f16", wgmma<Half>},
      {"wgmma.f32.bf16.bf16", wgmma<BFloat16>},
      {"wgmma.f32.tf32.tf32", wgmma<TF32>},
  };
  for (auto [name, handler] : converged) table[name] = {handler, Flow::converged};
}
