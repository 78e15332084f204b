// Gated DeltaNet's recurrence, token by token. A head's state S has a row for each key dimension and a column for each
// value dimension. With q and k normalised, a token does:
//
//   recalled = k S;   delta = strength * (v - decay * recalled);   S = decay * S + k' delta;   out = q S
//
// Columns are independent, so S is stored as strips of columns, and a task takes one strip through one sequence's
// tokens while it stays in the nearest cache. A lane is a column, so no sum crosses lanes.
#pragma once

#include "rowwise.h"
#include "states.h"

namespace {

// At least two registers, to hide the latency of their sums.
constexpr int kStripVectors = divide_up(2 * kLanes, kWidth), kStripColumns = kStripVectors * kWidth;

struct DeltaRule {
    States states;
    Rows out, q, k, v, a, b;
    const float *rates, *dt_bias;
    int64_t key_size, value_size, tiled;

    // The scalars of one token and value head. The norms of q and k are applied to sums, so neither is copied.
    struct Factors {
        float decay, strength, key, query;
    };

    int heads() const { return int(a.width); }
    int key_heads() const { return int(k.width / key_size); }
    int key_head(int head) const { return tiled ? head % key_heads() : head / (heads() / key_heads()); }

    void run(Pool& pool) const;

    void find_factors(int row, Factors* factors) const {
        for (int first = 0; first < heads(); first += kWidth) {
            const int available = heads() - first;
            const auto at = [&](const float* values) INLINE_LAMBDA { return load(values + first, available); };
            float decays[kWidth], strengths[kWidth];
            store(decays, exp(at(rates) * softplus(at(a[row]) + at(dt_bias))));
            store(strengths, sigmoid(at(b[row])));
            for (int lane = 0; lane < least(kWidth, available); ++lane) {
                const int64_t column = key_head(first + lane) * key_size;
                factors[first + lane] = {decays[lane], strengths[lane], inverse_norm(k[row] + column),
                                         inverse_norm(q[row] + column) / __builtin_sqrtf(float(key_size))};
            }
        }
    }

    float inverse_norm(const float* x) const { return 1 / __builtin_sqrtf(sum_of_squares(x, int(key_size)) + 1e-6f); }
};

// Some columns of one head's state. A head's last strip may be narrower than its vectors, and is then not `Whole`.
template <int Vectors, bool Whole>
class Strip {
  public:
    Strip(const DeltaRule& rule, int head, int first_column, int width)
        : rule_(rule),
          head_(head),
          width_(width),
          key_column_(rule.key_head(head) * rule.key_size),
          value_column_(head * rule.value_size + first_column) {}

    OUTLINE void follow(Range chain, const DeltaRule::Factors* all_factors) const {
        Columns recalled = recall(chain.begin);
        for (int row = chain.begin; row < chain.end; ++row) {
            const DeltaRule::Factors factors = all_factors[row * rule_.heads() + head_];
            Columns delta;
            UNROLL
            for (int i = 0; i < Vectors; ++i) {
                const Floats missing =
                    get(rule_.v[row] + value_column_, i) - recalled[i] * (factors.decay * factors.key);
                delta[i] = missing * (factors.strength * factors.key);
            }
            if (row + 1 < chain.end) {
                prefetch_token(row + 2);
                recalled = update<true>(row, factors, delta);
            } else {
                update<false>(row, factors, delta);
            }
        }
    }

  private:
    struct Columns {
        Floats vectors[Vectors];

        INLINE Columns() {
            UNROLL
            for (int i = 0; i < Vectors; ++i) vectors[i] = 0.0f;
        }
        INLINE Floats& operator[](int i) { return vectors[i]; }
    };

    // A strip's rows, `stride` apart. A fresh state is one row of zeros, over and over.
    struct Source {
        const float* data;
        int64_t stride;
    };

    INLINE int width() const { return Whole ? Vectors * kWidth : width_; }
    INLINE Floats get(const float* row, int i) const { return load(row + i * kWidth, width() - i * kWidth); }
    INLINE void put(float* row, int i, Floats x) const { store(row + i * kWidth, x, width() - i * kWidth); }

    INLINE float* target(int row) const { return rule_.states.target(row) + value_column_ * rule_.key_size; }
    INLINE Source source(int row) const {
        static constexpr float kZeros[Vectors * kWidth] = {};
        const float* const state = rule_.states.source(row);
        return state ? Source{state + value_column_ * rule_.key_size, width()} : Source{kZeros, 0};
    }

    // Decoding waits for memory. So a chain's first and last pass each fetch half of the next strip, which is most
    // often this thread's next task.
    INLINE void prefetch_next_strip(const float* strip, int64_t half_row) const {
        const int64_t row_bytes = width() * sizeof(float);
        const uintptr_t address = uintptr_t(strip) + rule_.key_size * row_bytes + half_row * (row_bytes / 2);
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // into L2, as two strips would fill L1
    }

    INLINE void prefetch_token(int row) const {
        const auto fetch = [&](const Rows& rows, int64_t first, int64_t count) INLINE_LAMBDA {
            const uintptr_t start = uintptr_t(rows.data + first) + row * rows.stride * sizeof(float);
            for (int64_t column = 0; column < count; column += kWidth) prefetch(start + column * sizeof(float));
        };
        fetch(rule_.q, key_column_, rule_.key_size);
        fetch(rule_.k, key_column_, rule_.key_size);
        fetch(rule_.v, value_column_, width());
        fetch(rule_.out, value_column_, width());
    }

    INLINE Columns recall(int row) const {
        const float* const key = rule_.k[row] + key_column_;
        const Source from = source(row);
        Columns recalled;
        for (int64_t index = 0; index < rule_.key_size; ++index) {
            prefetch_next_strip(from.data, index);
            UNROLL
            for (int i = 0; i < Vectors; ++i)
                recalled[i] = fma(get(from.data + index * from.stride, i), key[index], recalled[i]);
        }
        return recalled;
    }

    // Writes the row's state and output. With `More`, it returns on the way what `recall(row + 1)` would, to the bit.
    template <bool More>
    INLINE Columns update(int row, DeltaRule::Factors factors, Columns delta) const {
        const float *const key = rule_.k[row] + key_column_, *const query = rule_.q[row] + key_column_;
        const float* const next_key = More ? key + rule_.k.stride : nullptr;
        const int64_t key_size = rule_.key_size;
        const Source from = source(row);
        float* const to = target(row);
        Columns output, recalled;
        for (int64_t index = 0; index < key_size; ++index) {
            // Read before the stores, which the compiler must assume to change them.
            const Floats key_value = key[index], query_value = query[index], next_value = More ? next_key[index] : 0.0f;
            if constexpr (!More) prefetch_next_strip(from.data, key_size + index);
            UNROLL
            for (int i = 0; i < Vectors; ++i) {
                const Floats state = fma(delta[i], key_value, get(from.data + index * from.stride, i) * factors.decay);
                put(to + index * width(), i, state);
                output[i] = fma(state, query_value, output[i]);
                if constexpr (More) recalled[i] = fma(state, next_value, recalled[i]);
            }
        }
        UNROLL
        for (int i = 0; i < Vectors; ++i) put(rule_.out[row] + value_column_, i, output[i] * factors.query);
        return recalled;
    }

    const DeltaRule& rule_;
    const int head_, width_;
    const int64_t key_column_, value_column_;
};

void DeltaRule::run(Pool& pool) const {
    const int rows = v.count();
    Carver carver;
    const size_t chains_at = carver.add<Range>(rows), factors_at = carver.add<Factors>(size_t(rows) * heads());
    char* const scratch = relume::shared_scratch(pool, carver.bytes);
    Range* const chains = reinterpret_cast<Range*>(scratch + chains_at);
    Factors* const factors = reinterpret_cast<Factors*>(scratch + factors_at);
    for_each_row(pool, rows, 2 * heads() * key_size, [&](int row) { find_factors(row, factors + row * heads()); });

    const int strips = divide_up(int(value_size), kStripColumns);
    parallel(pool, states.find_chains(chains) * heads() * strips, [&](int task, int) {
        const Range chain = chains[task / strips / heads()];
        const int head = task / strips % heads(), first = task % strips * kStripColumns;
        const int width = least(kStripColumns, int(value_size) - first);
        if (width == kStripColumns) return Strip<kStripVectors, true>(*this, head, first, width).follow(chain, factors);
        with_constant<kStripVectors>(divide_up(width, kWidth), [&]<int Vectors>() {
            Strip<Vectors, false>(*this, head, first, width).follow(chain, factors);
        });
    });
}

}  // namespace
