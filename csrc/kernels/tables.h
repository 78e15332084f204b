// An instruction set's kernels are a chain of tables. Each is a file, compiled once for each set, so that a change
// rebuilds only its own. All but the table has internal linkage, and no library template is used.
#pragma once

#include "../kernel_table.h"

#define RELUME_JOIN(name, set) name##_##set
#define RELUME_IN_SET(name, set) RELUME_JOIN(name, set)
#define RELUME_NAME(name) RELUME_IN_SET(name, RELUME_SET)

#define RELUME_TABLE(name, list, rest) \
    constinit const relume::KernelTable relume::RELUME_NAME(name) = {list, sizeof list / sizeof *list, rest}

#define NAMED_MATRIX_KERNELS(Block, name)                                                \
    kernel<Linear<Block>>("linear " name), kernel<RoutedLinear<Block>>("experts " name), \
        kernel<Embed<Block>>("embed " name)
#define MATRIX_KERNELS(Block) NAMED_MATRIX_KERNELS(Block, #Block)

namespace relume {
extern const KernelTable RELUME_NAME(matrix_kernels), RELUME_NAME(codebook_kernels);
}
