// One part of one layer's recurrent state, in all slots.
#pragma once

#include "common.h"

namespace {

struct States {
    float* data;
    int64_t slot_stride;
    Indices slots;  // for each row, the slot that it reads and the slot that it writes

    // The state before a row, or null if that is a fresh one of zeros.
    const float* source(int row) const { return slots[row][0] < 0 ? nullptr : data + slots[row][0] * slot_stride; }
    float* target(int row) const { return data + slots[row][1] * slot_stride; }

    bool continues(int row) const { return row > 0 && slots[row][0] == slots[row - 1][1]; }

    // A chain is the rows of one sequence: each continues the one before it. Chains are independent.
    // Fills `chains`, which has room for one a row, and returns their count.
    int find_chains(Range* chains) const {
        int count = 0;
        for (int row = 0; row < slots.count(); ++row) {
            if (!continues(row)) chains[count++].begin = row;
            chains[count - 1].end = row + 1;
        }
        return count;
    }
};

}  // namespace
