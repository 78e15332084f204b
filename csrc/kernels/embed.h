// Rows of a packed matrix, as floats.
#pragma once

#include "linear.h"

namespace {

// Copies out the rows that `ids` names. The matrix may be one part of a table, starting at `first_id`.
template <class Block>
struct Embed {
    Rows out;
    Indices ids;
    Matrix<Block> table;
    int64_t first_id;

    void run(Pool& pool) const {
        for_each_row(pool, ids.count(), 8 * table.columns, [&](int row) {
            const int64_t id = *ids[row] - first_id;
            if (id < 0 || id >= table.rows) return;
            const auto* const panel = table.panel(table.data, id / kWidth);
            for (int index = 0, first = 0; index < table.blocks(); ++index) {
                const Block& block = table.block(panel, index);
                ROLLED
                for (int group = 0; group < Block::kGroups; ++group, first += Block::kColumns) {
                    float values[Block::kColumns];
                    read_group(values, block, group, int(id % kWidth));
                    const int count = least(Block::kColumns, int(table.columns) - first);
                    __builtin_memcpy(out[row] + first, values, count * sizeof(float));
                }
            }
        });
    }

    template <class Scalar>
    static INLINE Scalar lane_of(Vector<Scalar> x, int lane) {
        Scalar lanes[kWidth];
        store(lanes, x);
        return lanes[lane];
    }

    static INLINE void read_group(float* values, const Block& block, int group, int lane) {
        if constexpr (Block::kFloat) {
            for (int column = 0; column < Block::kColumns; ++column)
                values[column] = lane_of(block.operand(column), lane);
        } else {
            const float scale = lane_of(block.scale(group), lane);
            float minimum = 0;
            if constexpr (Block::kMinimum || Block::kMinimaApart) minimum = lane_of(block.minimum(group), lane);
            for (int line = 0; line < Block::kLines; ++line) {
                const int32_t codes = lane_of(block.codes(group, line), lane);
                for (int byte = 0; byte < 4; ++byte)
                    values[4 * line + byte] = scale * float(int8_t((codes >> 8 * byte & 255) - Block::kZero)) + minimum;
            }
        }
    }
};

}  // namespace
