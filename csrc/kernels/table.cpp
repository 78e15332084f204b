// The first table of an instruction set: all kernels but those of weight matrices.
#include "attention.h"
#include "causal_conv.h"
#include "delta_rule.h"
#include "low_rank.h"
#include "routing.h"
#include "rowwise.h"
#include "state_space.h"
#include "tables.h"

namespace {

constexpr relume::Kernel kKernels[] = {
    kernel<RmsNorm>("rms_norm"),
    kernel<LayerNorm>("layer_norm"),
    kernel<Activate<identity>>("identity"),
    kernel<Activate<relu_squared>>("relu_squared"),
    kernel<Activate<signed_root>>("signed_root"),
    kernel<Activate<sigmoid>>("sigmoid"),
    kernel<Activate<silu>>("silu"),
    kernel<Activate<gelu>>("gelu"),
    kernel<Activate<gelu_tanh>>("gelu_tanh"),
    kernel<Activate<quick_gelu>>("quick_gelu"),
    kernel<Add>("add"),
    kernel<Scale>("scale"),
    kernel<ScaleColumns>("scale_columns"),
    kernel<ScaleParts>("scale_parts"),
    kernel<SumParts>("sum_parts"),
    kernel<Clamp>("clamp"),
    kernel<SoftCap>("softcap"),
    kernel<RopeTable>("rope_table"),
    kernel<PositionFactors>("position_factors"),
    kernel<Rope>("rope"),
    kernel<TakeRows>("take_rows"),
    kernel<PutRows>("put_rows"),
    kernel<Route>("route"),
    kernel<AddExpertBiases>("add_expert_biases"),
    kernel<Mix>("mix"),
    kernel<AddLowRank>("add_low_rank"),
    kernel<StoreKV<HalfSheet>>("store_kv f16"),
    kernel<StoreKV<ByteSheet>>("store_kv u8"),
    kernel<Attention<HalfSheet>>("attention f16"),
    kernel<Attention<ByteSheet>>("attention u8"),
    kernel<StoreKV<LatentSheet>>("store_kv latent"),
    kernel<Attention<LatentSheet>>("attention latent"),
    kernel<StoreNotes>("store_notes"),
    kernel<ReadNotes>("read_notes"),
    kernel<ChooseGroups>("choose_groups"),
    kernel<CausalConv<identity>>("causal_conv"),
    kernel<CausalConv<silu>>("causal_conv silu"),
    kernel<DeltaRule>("delta_rule"),
    kernel<StateSpace>("state_space"),
};

}  // namespace

RELUME_TABLE(kernels, kKernels, &RELUME_NAME(matrix_kernels));
