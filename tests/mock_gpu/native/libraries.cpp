// Stands in for cuBLAS and cuDNN. Matrix products are computed, as coarsely as their caller allows; the rest is counted.
#include "device.h"
#include "numbers.h"

namespace {

void (*on_product)(int m, int n, int k, int operands, int result);

struct Blas {
  void* stream;
  int math_mode;
};

constexpr int tf32_math = 3, no_narrow_sums = 16;                      // cublasMath_t
constexpr int float32 = 0, float64 = 1, float16 = 2, bfloat16 = 14;    // cudaDataType_t
constexpr int sums_16f = 64, sums_32f = 68, sums_64f = 70, sums_tf32 = 77;  // cublasComputeType_t
constexpr int split = 64;  // a longer summed axis is split, as cuBLAS may do for a small result

struct Matrix {
  void* data;
  int type;
  i64 pitch;

  double get(i64 row, i64 column) const {
    const i64 at = column * pitch + row;
    if (type == float64) return ((double*)data)[at];
    return type == float32 ? ((float*)data)[at] : type == float16 ? float(((Half*)data)[at]) : float(((BFloat16*)data)[at]);
  }

  void set(i64 row, i64 column, double value) const {
    const i64 at = column * pitch + row;
    if (type == float64) ((double*)data)[at] = value;
    else if (type == float32) ((float*)data)[at] = value;
    else if (type == float16) ((Half*)data)[at] = value;
    else ((BFloat16*)data)[at] = float(value);
  }
};

// c = alpha op(a) op(b) + beta c, all column-major.
int gemm(Blas* handle, int turn_a, int turn_b, int m, int n, int k, double alpha, Matrix a, Matrix b, double beta, Matrix c, int sums) {
  if (a.pitch < (turn_a ? k : m) || b.pitch < (turn_b ? n : k) || c.pitch < m) return 7;  // CUBLAS_STATUS_INVALID_VALUE
  if (a.type != b.type || (c.type != a.type && c.type != float32)) return 15;
  const bool tf32 = a.type == float32 && ((handle->math_mode & 15) == tf32_math || sums == sums_tf32);
  const bool narrow = sums == sums_16f || (c.type >= float16 && !(handle->math_mode & no_narrow_sums));
  mock_state.tf32_products += tf32, mock_state.narrow_sums += narrow;
  if (on_product) on_product(m, n, k, a.type, c.type);
  return submit(handle->stream, [=] {
    auto operand = [&](double value) -> double { return tf32 ? float(TF32::rounded(value)) : value; };
    std::vector<double> rows(i64(m) * k), column(k);
    for (i64 i = 0; i < m; i++)
      for (i64 s = 0; s < k; s++) rows[i * k + s] = operand(turn_a ? a.get(s, i) : a.get(i, s));
    for (i64 j = 0; j < n; j++) {
      for (i64 s = 0; s < k; s++) column[s] = operand(turn_b ? b.get(j, s) : b.get(s, j));
      for (i64 i = 0; i < m; i++) {
        double sum = 0;
        for (i64 first = 0; first < k; first += split) {
          if (narrow) sum = a.type == float16 ? float(Half(sum)) : float(BFloat16(sum));
          for (i64 s = first; s < k && s < first + split; s++) sum += rows[i * k + s] * column[s];
        }
        c.set(i, j, alpha * sum + (beta ? beta * c.get(i, j) : 0));
      }
    }
    return 0;
  });
}

int counted() { return mock_state.launches++, mock_state.executes ? 15 : 0; }  // CUBLAS_STATUS_NOT_SUPPORTED

}  // namespace

#define SUCCEEDS(name) EXPORT int name() { return 0; }
#define CREATES(name) EXPORT int name(void** handle) { return *handle = new_handle(), 0; }
#define LAUNCHES(name) EXPORT int name() { return counted(); }

EXPORT int cublasCreate_v2(Blas** handle) { return *handle = new Blas{}, 0; }
EXPORT int cublasSetStream_v2(Blas* handle, void* stream) { return handle->stream = stream, 0; }
EXPORT int cublasSetMathMode(Blas* handle, int mode) { return handle->math_mode = mode, 0; }
EXPORT int cublasGetMathMode(Blas* handle, int* mode) { return *mode = handle->math_mode, 0; }
SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetSmCountTarget)
EXPORT void mock_watch_products(decltype(on_product) watcher) { on_product = watcher; }

EXPORT int cublasGemmEx(Blas* handle, int turn_a, int turn_b, int m, int n, int k, void* alpha, void* a, int a_type, int lda,
                        void* b, int b_type, int ldb, void* beta, void* c, int c_type, int ldc, int sums, int) {
  const int scalars = sums == sums_16f ? float16 : sums == sums_64f ? float64 : float32;
  return gemm(handle, turn_a, turn_b, m, n, k, Matrix{alpha, scalars}.get(0, 0), {a, a_type, lda}, {b, b_type, ldb},
              Matrix{beta, scalars}.get(0, 0), {c, c_type, ldc}, sums);
}

#define GEMM(name, type, sums)                                                                                       \
  EXPORT int name(Blas* handle, int turn_a, int turn_b, int m, int n, int k, void* alpha, void* a, int lda, void* b, \
                  int ldb, void* beta, void* c, int ldc) {                                                           \
    return cublasGemmEx(handle, turn_a, turn_b, m, n, k, alpha, a, type, lda, b, type, ldb, beta, c, type, ldc, sums, 0); \
  }
GEMM(cublasSgemm_v2, float32, sums_32f) GEMM(cublasDgemm_v2, float64, sums_64f)

CREATES(cudnnCreate) CREATES(cudnnCreateTensorDescriptor) CREATES(cudnnCreateActivationDescriptor)
SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnDestroyTensorDescriptor) SUCCEEDS(cudnnSetTensorNdDescriptor)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx) LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)

using Any = long;
EXPORT int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, Any, Any, Any, Any, size_t* bytes) { return *bytes = 0; }

EXPORT int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, Any, Any, Any, Any, Any, Any, Any, size_t* bytes) {
  return *bytes = 256, 0;
}

EXPORT int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t* bytes) {
  return *bytes = 256, 0;
}
