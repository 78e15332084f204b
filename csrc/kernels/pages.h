// One layer of the paged KV cache. A block holds, for each head, sheets of up to 16 tokens.
#pragma once

#include "common.h"
#include "sheets.h"

namespace {

template <class Sheet>
struct FoundSheet {
    Sheet* sheet;
    int first, tokens;  // the cache indices that it holds
};

template <class Sheet>
struct Pages {
    char* data;
    int64_t block_bytes, block_size, heads, head_size, value_size;
    Indices table_starts, block_table;

    int padded_size() const { return round_up(int(head_size), kWidth); }
    int padded_value_size() const { return round_up(int(value_size), kWidth); }

    int sheet_bytes() const {
        return int(sizeof(Sheet) + (Sheet::kOwnValues ? 2 : 1) * padded_size() * kWidth * sizeof(typename Sheet::Code));
    }

    // The sheet with cache index `index` of the sequence that the batch's row `row` belongs to.
    FoundSheet<Sheet> find(int row, int head, int index) const {
        const int size = int(block_size), sheet = index % size / kWidth;
        char* block = data + *block_table[*table_starts[row] + index / size] * block_bytes;
        return {reinterpret_cast<Sheet*>(block + (int64_t(head) * divide_up(size, kWidth) + sheet) * sheet_bytes()),
                index / size * size + sheet * kWidth, least(kWidth, size - sheet * kWidth)};
    }

    // Copies a head, with zeros up to its padded size.
    float* pad(float* to, const float* from) const {
        for (int column = 0; column < head_size; column += kWidth)
            store(to + column, load(from + column, int(head_size) - column));
        return to;
    }
};

template <class Sheet>
struct StoreKV {
    Pages<Sheet> pages;
    Rows keys, values;
    Indices cache_indices;

    // Neighbouring tokens share cache lines, so a task takes many of them for a head. Neighbouring tasks share rows,
    // so that two threads seldom wait for the system to supply the same page.
    void run(Pool& pool) const {
        constexpr int kTaskRows = 32;
        const int rows = keys.count(), heads = int(pages.heads);
        const int together = most(1, kTaskRows / most(rows, 1)), bundles = divide_up(heads, together);
        char* const* scratch = relume::thread_scratch(pool, pages.padded_size() * sizeof(float));
        parallel(pool, divide_up(rows, kTaskRows) * bundles, [&](int task, int thread) {
            const int first_row = task / bundles * kTaskRows, first_head = task % bundles * together;
            for (int row = first_row; row < least(rows, first_row + kTaskRows); ++row)
                for (int head = first_head; head < least(heads, first_head + together); ++head)
                    store_head(row, head, reinterpret_cast<float*>(scratch[thread]));
        });
    }

    void store_head(int row, int head, float* padded) const {
        const int index = *cache_indices[row], size = pages.padded_size();
        const auto [sheet, first, tokens] = pages.find(row, head, index);
        sheet->store_key(index - first, pages.pad(padded, keys[row] + head * pages.head_size), size);
        if constexpr (Sheet::kOwnValues)
            sheet->store_value(index - first, pages.pad(padded, values[row] + head * pages.head_size), size);
    }
};

}  // namespace
