// Compiled once for each instruction set. All but the table has internal linkage, and no library template is used.
#include "attention.h"
#include "causal_conv.h"
#include "delta_rule.h"
#include "embed.h"
#include "limits.h"
#include "linear.h"
#include "rowwise.h"

namespace {

#define MATRIX_KERNELS(Block)                                                                \
    kernel<Linear<Block>>("linear " #Block), kernel<RoutedLinear<Block>>("experts " #Block), \
        kernel<Embed<Block>>("embed " #Block)

constexpr relume::Kernel kKernels[] = {
    kernel<RmsNorm>("rms_norm"),
    kernel<LayerNorm>("layer_norm"),
    kernel<Activate<sigmoid>>("sigmoid"),
    kernel<Activate<silu>>("silu"),
    kernel<Activate<gelu>>("gelu"),
    kernel<Activate<gelu_tanh>>("gelu_tanh"),
    kernel<Activate<quick_gelu>>("quick_gelu"),
    kernel<Add>("add"),
    kernel<Scale>("scale"),
    kernel<SoftCap>("softcap"),
    kernel<RopeTable>("rope_table"),
    kernel<Rope>("rope"),
    kernel<TakeRows>("take_rows"),
    kernel<PutRows>("put_rows"),
    kernel<Route>("route"),
    kernel<Mix>("mix"),
    kernel<StoreKV<HalfSheet>>("store_kv f16"),
    kernel<StoreKV<ByteSheet>>("store_kv u8"),
    kernel<Attention<HalfSheet>>("attention f16"),
    kernel<Attention<ByteSheet>>("attention u8"),
    kernel<CausalConv<identity>>("causal_conv"),
    kernel<CausalConv<silu>>("causal_conv silu"),
    kernel<DeltaRule>("delta_rule"),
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
};

}  // namespace

constinit const relume::KernelTable relume::RELUME_TABLE = {kKernels, sizeof kKernels / sizeof *kKernels, nullptr};
