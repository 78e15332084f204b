// Choosing each row's experts, and joining their results.
#pragma once

#include "rowwise.h"

namespace {

// Fills `chosen` with the places of the `count` highest scores, in order. The lowest place comes first on a tie.
INLINE void rank_best(int32_t* chosen, int count, const float* scores, int places) {
    for (int place = 0; place < places; ++place) {
        int rank = least(place, count);
        for (; rank > 0 && scores[place] > scores[chosen[rank - 1]]; --rank)
            if (rank < count) chosen[rank] = chosen[rank - 1];
        if (rank < count) chosen[rank] = place;
    }
}

struct Route {
    RowsOf<int32_t> choices;
    Rows weights, scores, ranked_by;
    int64_t softmax, renormalise;  // without `softmax`, the scores are the weights as they are
    const float* factors;          // one for each expert, or null

    void run(Pool& pool) const {
        const int used = int(choices.width), experts = int(scores.width);
        for_each_row(pool, scores.count(), 8 * experts, [&](int row) {
            const float* own = scores[row];
            int32_t* chosen = choices[row];
            rank_best(chosen, used, ranked_by[row], experts);
            const auto mass = [&](int expert) {
                return softmax ? exp2_of((own[expert] - own[chosen[0]]) * kLog2E) : own[expert];
            };
            float total = softmax || renormalise ? 1e-20f : 1;  // sigmoids can all be 0
            for (int index = 0; index < (renormalise ? used : softmax ? experts : 0); ++index)
                total += mass(renormalise ? chosen[index] : index);
            for (int rank = 0; rank < used; ++rank)
                weights[row][rank] = mass(chosen[rank]) / total * (factors ? factors[chosen[rank]] : 1);
        });
    }
};

// Adds each chosen expert's bias to its output, in place.
struct AddExpertBiases {
    Rows outputs;
    Indices choices;
    const float* biases;

    void run(Pool& pool) const {
        const int64_t size = outputs.width / choices.width;
        for_each_row(pool, outputs.count(), outputs.width, [&](int row) {
            for (int64_t rank = 0; rank < choices.width; ++rank) {
                float* const output = outputs[row] + rank * size;
                const float* const bias = biases + choices[row][rank] * size;
                map_row(output, size, [&](auto at) INLINE_LAMBDA { return at(output) + at(bias); });
            }
        });
    }
};

// Sums the chosen experts' outputs in rank order.
struct Mix {
    Rows out, outputs, weights;

    void run(Pool& pool) const {
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA {
            Floats sum = 0.0f;
            for (int64_t rank = 0; rank < weights.width; ++rank)
                sum = fma(at(outputs[row] + rank * out.width), weights[row][rank], sum);
            return sum;
        });
    }
};

}  // namespace
