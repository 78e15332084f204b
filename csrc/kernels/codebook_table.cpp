// The kernels of matrices whose weights come from a codebook.
#include "decoded.h"
#include "embed.h"
#include "tables.h"

#define CODEBOOK_KERNELS(Type) NAMED_MATRIX_KERNELS(Decoded<Type::Coding>, #Type)

namespace {

constexpr relume::Kernel kKernels[] = {
    CODEBOOK_KERNELS(IQ1_S), CODEBOOK_KERNELS(IQ1_M),   CODEBOOK_KERNELS(IQ2_XXS), CODEBOOK_KERNELS(IQ2_XS),
    CODEBOOK_KERNELS(IQ2_S), CODEBOOK_KERNELS(IQ3_XXS), CODEBOOK_KERNELS(IQ3_S),
};

}  // namespace

RELUME_TABLE(codebook_kernels, kKernels, nullptr);
