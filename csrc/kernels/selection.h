// Sparse attention's choice of keys. Tokens form groups, and each query picks groups by the notes of their last tokens.
#pragma once

#include "math.h"

namespace {

// A bit for each group of a sequence's tokens. With no bits, all are chosen.
struct Chosen {
    const int32_t* bits;
    int group_size;

    bool has(int group) const { return bits[group / 32] >> group % 32 & 1; }

    bool any_of(Range tokens) const {
        if (!bits) return true;
        for (int group = tokens.begin / group_size; group * group_size < tokens.end; ++group)
            if (has(group)) return true;
        return false;
    }
};

// One layer's notes: a few floats for each token, in the blocks of the KV cache.
struct Notes {
    char* data;
    int64_t block_bytes, block_size, size;
    Indices table_starts, block_table;

    float* of(int row, int index) const {
        char* const block = data + *block_table[*table_starts[row] + index / int(block_size)] * block_bytes;
        return reinterpret_cast<float*>(block) + index % int(block_size) * size;
    }
};

struct StoreNotes {
    Notes notes;
    Rows rows;
    Indices cache_indices;
    int64_t every;

    void run(Pool& pool) const {
        for_each_row(pool, rows.count(), rows.width, [&](int row) {
            const int index = *cache_indices[row];
            if ((index + 1) % every == 0) __builtin_memcpy(notes.of(row, index), rows[row], rows.width * sizeof(float));
        });
    }
};

struct ReadNotes {
    Notes notes;
    Rows out;
    Indices cache_indices;
    int64_t back;

    void run(Pool& pool) const {
        for_each_row(pool, out.count(), out.width, [&](int row) {
            __builtin_memcpy(out[row], notes.of(row, most(0, *cache_indices[row] - int(back))),
                             out.width * sizeof(float));
        });
    }
};

struct ChooseGroups {
    Notes notes;
    RowsOf<int32_t> out;  // each row's `Chosen::bits`
    Rows q;
    Indices cache_indices;
    int64_t head_size, group_size, count;

    static constexpr int kWave = 16, kTaskGroups = 512;

    int whole_groups(int row) const { return (*cache_indices[row] + 1) / int(group_size); }

    // A wave of rows at a time, so that the scores take little memory.
    void run(Pool& pool) const {
        for (int first = 0; first < q.count(); first += kWave) {
            const int rows = least(kWave, q.count() - first);
            int groups = 1;
            for (int row = first; row < first + rows; ++row) groups = most(groups, whole_groups(row));
            auto* const scores =
                reinterpret_cast<uint32_t*>(relume::shared_scratch(pool, sizeof(float) * rows * groups));
            const int tasks_a_row = groups > count ? divide_up(groups, kTaskGroups) : 0;
            parallel(pool, rows * tasks_a_row, [&](int task, int) {
                const int row = first + task % rows, begin = task / rows * kTaskGroups;
                for (int group = begin; group < least(begin + kTaskGroups, whole_groups(row)); ++group)
                    scores[(row - first) * groups + group] = __builtin_bit_cast(uint32_t, score(row, group));
            });
            for_each_row(pool, rows, 8 * groups, [&](int index) { choose(first + index, scores + index * groups); });
        }
    }

    float score(int row, int group) const {
        const float* const key = notes.of(row, (group + 1) * int(group_size) - 1);
        const int size = int(head_size);
        float total = 0;
        for (const float* head = q[row]; head < q[row] + q.width; head += size) {
            Floats sums = 0.0f;
            for (int column = 0; column < size; column += kWidth)
                sums = fma(load(head + column, size - column), load(key + column, size - column), sums);
            total += kLarger(reduce(sums, kAdd), 0.0f);
        }
        return total;
    }

    static int count_from(uint32_t least_score, const uint32_t* scores, int groups) {
        int found = 0;
        for (int group = 0; group < groups; ++group) found += scores[group] >= least_score;
        return found;
    }

    // No score is negative, so as integers they keep their order, and the bar can be found bit by bit.
    void choose(int row, const uint32_t* scores) const {
        const int groups = whole_groups(row);
        auto* const bits = reinterpret_cast<uint32_t*>(out[row]);
        __builtin_memset(bits, groups <= count ? 0xFF : 0, (groups / 32 + 1) * sizeof(uint32_t));
        if (groups <= count) return;
        uint32_t bar = 0;
        for (uint32_t bit = 1u << 30; bit; bit >>= 1)
            if (count_from(bar | bit, scores, groups) >= count) bar |= bit;
        int ties = int(count) - count_from(bar + 1, scores, groups);  // which go to the earliest groups
        for (int group = 0; group < groups; ++group)
            if (scores[group] > bar || (scores[group] == bar && ties-- > 0)) bits[group / 32] |= 1u << group % 32;
        bits[groups / 32] |= 1u << groups % 32;  // the group that is not yet whole
    }
};

}  // namespace
