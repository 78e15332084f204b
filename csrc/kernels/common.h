// What all kernels share. A kernel is a struct of 8-byte arguments, which Python packs in the same order,
// with a `run` method.
#pragma once

#include "../kernel_table.h"
#include "../simd/vectors.h"

namespace {

using relume::Pool;

template <class Arguments>
constexpr relume::Kernel kernel(const char* name) {
    return {name, [](const void* arguments, Pool& pool) { read<Arguments>(arguments).run(pool); }, sizeof(Arguments)};
}

template <class Scalar>
struct RowsOf {
    Scalar* data;
    int64_t stride, width;
    const int32_t* live;  // read at each replay, so that one graph serves batches of any size

    int count() const { return *live; }
    Scalar* operator[](int64_t row) const { return data + row * stride; }
};

using Rows = RowsOf<float>;
using Indices = RowsOf<const int32_t>;

struct Range {
    int begin, end;

    bool empty() const { return begin >= end; }
    bool holds(int index) const { return begin <= index && index < end; }
    Range within(Range other) const { return {most(begin, other.begin), least(end, other.end)}; }
    Range around(Range other) const { return {least(begin, other.begin), most(end, other.end)}; }
};

// Calls `body(task, thread)` for each task.
template <class Body>
void parallel(Pool& pool, int tasks, const Body& body) {
    const auto call = [](const void* closure, int task, int thread) {
        (*static_cast<const Body*>(closure))(task, thread);
    };
    relume::run_tasks(pool, tasks, call, &body);
}

// Calls `body(row)` for each row, sharing the work only where that pays.
template <class Body>
void for_each_row(Pool& pool, int rows, int64_t width, const Body& body) {
    const int batch = most(1, int(8192 / width));
    parallel(pool, divide_up(rows, batch), [&](int task, int) {
        for (int row = task * batch; row < least(rows, (task + 1) * batch); ++row) body(row);
    });
}

// Cuts arrays out of one piece of scratch memory.
struct Carver {
    size_t bytes = 0;

    template <class T>
    size_t add(size_t count) {
        const size_t start = bytes;
        bytes += (count * sizeof(T) + 63) / 64 * 64;
        return start;
    }
};

// Any address will do: a prefetch never faults.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

}  // namespace
