// One layer of the paged KV cache.
//
// A block holds, for each head, sheets of up to 16 tokens in F16. A sheet is its keys, transposed so that a
// lane is a token, and then its values, as squares of 16 tokens by 16 columns.
#pragma once

#include "common.h"

namespace {

constexpr int kSquare = kWidth * kWidth;

struct Sheet {
    Half* keys;
    int first, tokens;  // the cache indices that it holds
};

struct Pages {
    Half* data;
    int64_t block_stride, block_size, heads, head_size;
    Indices table_starts, block_table;

    int padded_size() const { return round_up(int(head_size), kWidth); }
    int values_offset() const { return padded_size() * kWidth; }

    // The sheet with cache index `index` of the sequence that the batch's row `row` belongs to.
    Sheet find(int row, int head, int index) const {
        const int size = int(block_size), sheet = index % size / kWidth;
        Half* block = data + *block_table[*table_starts[row] + index / size] * block_stride;
        return {block + (int64_t(head) * divide_up(size, kWidth) + sheet) * 2 * values_offset(),
                index / size * size + sheet * kWidth, least(kWidth, size - sheet * kWidth)};
    }
};

struct StoreKV {
    Pages pages;
    Rows keys, values;
    Indices cache_indices;

    void run(Pool& pool) const {
        constexpr int kTaskRows = 32;
        const int rows = keys.count(), batches = divide_up(rows, kTaskRows);
        parallel(pool, batches * int(pages.heads), [&](int task, int) {
            const int first = task % batches * kTaskRows;
            for (int row = first; row < least(rows, first + kTaskRows); ++row) store_head(row, task / batches);
        });
    }

    void store_head(int row, int head) const {
        const int size = int(pages.head_size), index = *cache_indices[row];
        const Sheet sheet = pages.find(row, head, index);
        const int lane = index - sheet.first;
        for (int column = 0; column < size; column += kWidth) {
            Half key[kWidth], *square = sheet.keys + column * kWidth;
            store_f16(key, load(keys[row] + head * size + column, size - column));
            UNROLL
            for (int i = 0; i < kWidth; ++i) square[i * kWidth + lane] = key[i];
            store_f16(square + pages.values_offset() + lane * kWidth,
                      load(values[row] + head * size + column, size - column));
        }
    }
};

}  // namespace
