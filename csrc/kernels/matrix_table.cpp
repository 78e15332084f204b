// The kernels of weight matrices.
#include "embed.h"
#include "limits.h"
#include "linear.h"
#include "tables.h"

namespace {

constexpr relume::Kernel kKernels[] = {
    kernel<ReadMemory>("read_memory"),
    kernel<MultiplyOnly<Q4_0>>("multiply_only int8"),
    kernel<MultiplyOnly<F32>>("multiply_only F32"),
    kernel<MultiplyOnly<F32>>("multiply_only BF16"),
    MATRIX_KERNELS(F32),
    MATRIX_KERNELS(F16),
    MATRIX_KERNELS(BF16),
    MATRIX_KERNELS(Q4_0),
    MATRIX_KERNELS(Q4_1),
    MATRIX_KERNELS(Q5_0),
    MATRIX_KERNELS(Q5_1),
    MATRIX_KERNELS(Q8_0),
    MATRIX_KERNELS(Q2_K),
    MATRIX_KERNELS(Q3_K),
    MATRIX_KERNELS(Q4_K),
    MATRIX_KERNELS(Q5_K),
    MATRIX_KERNELS(Q6_K),
    MATRIX_KERNELS(IQ4_NL),
    MATRIX_KERNELS(IQ4_XS),
    MATRIX_KERNELS(MXFP4),
    MATRIX_KERNELS(Q4_Z16),
    MATRIX_KERNELS(Q4_Z64),
    MATRIX_KERNELS(Q4_Z128),
    MATRIX_KERNELS(Q8_Z64),
};

}  // namespace

RELUME_TABLE(matrix_kernels, kKernels, &RELUME_NAME(codebook_kernels));
