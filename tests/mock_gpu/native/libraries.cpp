// Stands in for cuBLAS and cuDNN. ATen reaches them only where launches do nothing; layerswap calls one product.
#include "device.h"
#include "numbers.h"

namespace {

struct Blas {
  void* stream;
  int math_mode;
};

constexpr int tf32_math = 3;  // CUBLAS_TF32_TENSOR_OP_MATH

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
LAUNCHES(cublasDgemm_v2) LAUNCHES(cublasGemmEx) LAUNCHES(cublasSgemmEx)

// c = alpha op(a) op(b) + beta c, all column-major.
EXPORT int cublasSgemm_v2(Blas* handle, int turn_a, int turn_b, int m, int n, int k, const float* alpha, const float* a,
                          int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
  if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return 7;  // CUBLAS_STATUS_INVALID_VALUE
  const bool tf32 = handle->math_mode == tf32_math;
  mock_state.tf32_products += tf32;
  return submit(handle->stream, [=, alpha = *alpha, beta = *beta] {
    auto operand = [&](float value) -> double { return tf32 ? float(TF32::rounded(value)) : value; };
    std::vector<double> rows(i64(m) * k), column(k);
    for (i64 i = 0; i < m; i++)
      for (i64 s = 0; s < k; s++) rows[i * k + s] = operand(turn_a ? a[i * lda + s] : a[s * lda + i]);
    for (i64 j = 0; j < n; j++) {
      for (i64 s = 0; s < k; s++) column[s] = operand(turn_b ? b[s * ldb + j] : b[j * ldb + s]);
      for (i64 i = 0; i < m; i++) {
        double sum = 0;
        for (i64 s = 0; s < k; s++) sum += rows[i * k + s] * column[s];
        c[j * ldc + i] = alpha * sum + (beta ? beta * c[j * ldc + i] : 0);
      }
    }
    return 0;
  });
}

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
