// The kernels that BF16 products replace. All others are those of the AVX-512 table.
#include "bf16_pairs.h"
#include "limits.h"
#include "linear.h"
#include "tables.h"

namespace {

constexpr relume::Kernel kKernels[] = {
    kernel<Linear<BF16Pairs>>("linear BF16"),
    kernel<RoutedLinear<BF16Pairs>>("experts BF16"),
    kernel<MultiplyOnly<BF16Pairs>>("multiply_only BF16"),
};

}  // namespace

RELUME_TABLE(kernels, kKernels, &kernels_avx512);
