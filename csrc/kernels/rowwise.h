// Kernels that treat each row alone.
#pragma once

#include "common.h"
#include "math.h"

namespace {

// Writes `value(load_from)` to each vector of a row, where `load_from(row)` gives the same columns of another.
template <class Value>
INLINE void map_row(float* out, int64_t width, Value value) {
    for (int column = 0; column < width; column += kWidth) {
        const int available = int(width) - column;
        store(out + column, value([&](const float* row) INLINE_LAMBDA { return load(row + column, available); }),
              available);
    }
}

template <class Value>
void map_rows(Pool& pool, const Rows& out, Value value) {
    for_each_row(pool, out.count(), out.width,
                 [&](int row) { map_row(out[row], out.width, [&](auto at) INLINE_LAMBDA { return value(row, at); }); });
}

INLINE float sum_of_squares(const float* x, int width) {
    Floats squares = 0.0f;
    for (int column = 0; column < width; column += kWidth) {
        const Floats values = load(x + column, width - column);
        squares = fma(values, values, squares);
    }
    return reduce(squares, kAdd);
}

INLINE float mean_square(const float* x, int width) { return sum_of_squares(x, width) / float(width); }

struct RmsNorm {
    Rows out, x;
    const float* weight;
    int64_t length;
    double epsilon;

    void run(Pool& pool) const {
        for_each_row(pool, x.count(), x.width, [&](int row) {
            for (int64_t first = 0; first < x.width; first += length) {
                const float* in = x[row] + first;
                const float factor = 1 / __builtin_sqrtf(mean_square(in, int(length)) + float(epsilon));
                map_row(out[row] + first, length, [&](auto at) INLINE_LAMBDA { return at(in) * factor * at(weight); });
            }
        });
    }
};

struct LayerNorm {
    Rows out, x;
    const float *weight, *bias;
    double epsilon;

    void run(Pool& pool) const {
        const int width = int(x.width);
        for_each_row(pool, x.count(), width, [&](int row) {
            float* const to = out[row];
            Floats sums = 0.0f;
            for (int column = 0; column < width; column += kWidth) sums = sums + load(x[row] + column, width - column);
            const float mean = reduce(sums, kAdd) / float(width);
            map_row(to, width, [&](auto at) INLINE_LAMBDA { return at(x[row]) - mean; });
            const float factor = 1 / __builtin_sqrtf(mean_square(to, width) + float(epsilon));
            map_row(to, width, [&](auto at) INLINE_LAMBDA { return fma(at(to) * factor, at(weight), at(bias)); });
        });
    }
};

INLINE Floats identity(Floats x) { return x; }
INLINE Floats relu_squared(Floats x) { return max(0.0f, x) * max(0.0f, x); }

INLINE Floats signed_root(Floats x) {
    float lanes[kWidth];
    store(lanes, x);
    for (float& lane : lanes) lane = __builtin_copysignf(__builtin_sqrtf(__builtin_fabsf(lane)), lane);
    return load(lanes);
}

INLINE Floats sigmoid(Floats x) { return times_sigmoid(1.0f, x); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }
INLINE Floats quick_gelu(Floats x) { return times_sigmoid(x, x * 1.702f); }
INLINE Floats gelu_tanh(Floats x) { return times_sigmoid(x, x * fma(x * x, 0.0713548163f, 1.5957691216f)); }

template <Floats (*Function)(Floats)>
struct Activate {
    Rows out, x, times;  // `times` may have no data

    void run(Pool& pool) const {
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA {
            const Floats active = Function(at(x[row]));
            return times.data ? active * at(times[row]) : active;
        });
    }
};

struct Add {
    Rows out, x, y;
    double scale;

    void run(Pool& pool) const {
        const float factor = float(scale);
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA { return fma(at(y[row]), factor, at(x[row])); });
    }
};

struct Scale {
    Rows out, x;
    double factor;

    void run(Pool& pool) const {
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA { return at(x[row]) * float(factor); });
    }
};

struct ScaleColumns {
    Rows out, x;
    const float *factors, *offsets;  // either may be null

    void run(Pool& pool) const {
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA {
            const Floats scaled = factors ? at(x[row]) * at(factors) : at(x[row]);
            return offsets ? scaled + at(offsets) : scaled;
        });
    }
};

struct ScaleParts {
    Rows out, x, factors;

    void run(Pool& pool) const {
        const int64_t size = x.width / factors.width;
        for_each_row(pool, x.count(), x.width, [&](int row) {
            for (int64_t part = 0; part < factors.width; ++part)
                map_row(out[row] + part * size, size,
                        [&](auto at) INLINE_LAMBDA { return at(x[row] + part * size) * factors[row][part]; });
        });
    }
};

struct SumParts {
    Rows out, x;

    void run(Pool& pool) const {
        const int size = int(x.width / out.width);
        for_each_row(pool, x.count(), x.width, [&](int row) {
            for (int part = 0; part < out.width; ++part) {
                Floats sums = 0.0f;
                for (int column = 0; column < size; column += kWidth)
                    sums = sums + load(x[row] + part * size + column, size - column);
                out[row][part] = reduce(sums, kAdd);
            }
        });
    }
};

struct Clamp {
    Rows out, x;
    double low, high;

    void run(Pool& pool) const {
        map_rows(pool, out,
                 [&](int row, auto at) INLINE_LAMBDA { return min(float(high), max(float(low), at(x[row]))); });
    }
};

struct SoftCap {
    Rows out, x;
    double cap;

    void run(Pool& pool) const {
        map_rows(pool, out, [&](int row, auto at) INLINE_LAMBDA { return soft_cap(at(x[row]), float(cap)); });
    }
};

struct RopeTable {
    Rows out;
    Indices positions;
    const float *frequencies, *axes;
    double scale;

    void run(Pool& pool) const {
        const int64_t pairs = out.width / 2;
        for_each_row(pool, out.count(), 16 * pairs, [&](int row) {
            for (int64_t pair = 0; pair < pairs; ++pair) {
                // The angle is rounded to a float, as it was in training.
                const Turn turn = turn_by(float(positions[row][int(axes[pair])]) * frequencies[pair]);
                out[row][pair] = float(turn.cosine * scale);
                out[row][pairs + pair] = float(turn.sine * scale);
            }
        });
    }
};

struct PositionFactors {
    Rows out;
    Indices positions;
    int64_t period;
    double growth;

    void run(Pool&) const {
        for (int row = 0; row < out.count(); ++row)
            *out[row] = float(1 + growth * logarithm(double(1 + *positions[row] / period)));
    }
};

struct Rope {
    Rows out, x, table;
    int64_t head_size;

    void run(Pool& pool) const {
        const int64_t pairs = table.width / 2;
        for_each_row(pool, x.count(), x.width, [&](int row) {
            const float *cosine = table[row], *sine = cosine + pairs;
            for (int64_t head = 0; head < x.width; head += head_size) {
                const float *a = x[row] + head, *b = a + pairs;
                float* const to = out[row] + head;
                map_row(to, pairs, [&](auto at) INLINE_LAMBDA { return at(a) * at(cosine) - at(b) * at(sine); });
                map_row(to + pairs, pairs,
                        [&](auto at) INLINE_LAMBDA { return at(b) * at(cosine) + at(a) * at(sine); });
                map_row(to + 2 * pairs, head_size - 2 * pairs, [&](auto at) INLINE_LAMBDA { return at(b + pairs); });
            }
        });
    }
};

struct TakeRows {
    Rows out, x;
    Indices indices;

    void run(Pool& pool) const {
        for_each_row(pool, indices.count(), out.width, [&](int row) {
            for (int64_t piece = 0; piece < indices.width; ++piece)
                __builtin_memcpy(out[row] + piece * x.width, x[indices[row][piece]], x.width * sizeof(float));
        });
    }
};

struct PutRows {
    Rows out, rows;
    Indices indices;

    void run(Pool&) const {
        for (int row = 0; row < indices.count(); ++row)
            __builtin_memcpy(out[*indices[row]], rows[row], rows.width * sizeof(float));
    }
};

}  // namespace
