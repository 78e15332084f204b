// Attention of a flat batch over the paged cache: how the work is cut up and shared.
#pragma once

#include "segment.h"

namespace {

struct Attention {
    Pages pages;
    Rows out, q;
    Indices cache_indices, first_visible, last_visible;
    int64_t window;
    double scale, softcap;

    // Rows of one sequence that read each segment together, with all the query heads of a KV head.
    struct Band {
        int first_row, rows;
        Range visible;
    };

    // A thread's memory for the queries of one band and KV head.
    struct Workspace {
        float *queries, *summaries, *tile_summaries;
        Range* visible;
    };

    int group() const { return int(q.width / (pages.heads * pages.head_size)); }
    int band_rows() const { return most(1, 8 * kTileQueries / group()); }
    int summary_floats() const { return Summary::floats(pages.padded_size()); }

    Range visible(int row) const {
        const int in_window = window ? int(*cache_indices[row] - window + 1) : 0;
        return {most(in_window, *first_visible[row]), *last_visible[row] + 1};
    }

    // Calls `found(band)` for each band.
    template <class Found>
    void cut_bands(Found found) const {
        for (int row = 0; row < q.count();) {
            Band band = {row, 0, visible(row)};
            const int sequence = *pages.table_starts[row];
            for (; row < q.count() && band.rows < band_rows() && *pages.table_starts[row] == sequence; ++row) {
                band.visible = band.visible.around(visible(row));
                ++band.rows;
            }
            found(band);
        }
    }

    void run(Pool& pool) const {
        int band_count = 0, queries = 0, segments = 0;
        cut_bands([&](const Band& band) {
            ++band_count;
            queries = most(queries, round_up(band.rows * group(), kTileQueries));
            segments = most(segments, divide_up(band.visible.end, kSegment));
        });
        const int jobs = band_count * int(pages.heads), threads = relume::thread_count(pool);
        // With few jobs, as when one long sequence is decoded, segments are shared out too.
        const bool split = segments > 1 && threads > 1 && jobs < 4 * threads;
        const size_t job_floats = size_t(queries) * summary_floats();

        Carver shared, own;
        shared.add<Band>(band_count);
        const size_t parts_at = shared.add<float>(split ? job_floats * jobs * segments : 0);
        char* const scratch = relume::shared_scratch(pool, shared.bytes);
        Band *const bands = reinterpret_cast<Band*>(scratch), *next = bands;
        float* const parts = reinterpret_cast<float*>(scratch + parts_at);
        cut_bands([&](const Band& band) { *next++ = band; });

        const size_t offsets[] = {own.add<float>(queries * pages.head_size), own.add<float>(job_floats),
                                  own.add<float>(kTileQueries * summary_floats()), own.add<Range>(queries)};
        char* const* starts = relume::thread_scratch(pool, own.bytes);
        const auto workspace = [&](int thread) {
            const auto floats = [&](int index) { return reinterpret_cast<float*>(starts[thread] + offsets[index]); };
            return Workspace{floats(0), floats(1), floats(2), reinterpret_cast<Range*>(starts[thread] + offsets[3])};
        };

        if (split) {
            parallel(pool, jobs * segments, [&](int task, int thread) {
                const int job = task / segments, index = task % segments, head = job / band_count;
                Workspace space = workspace(thread);
                space.summaries = parts + task * job_floats;
                gather(bands[job % band_count], head, space);
                attend(bands[job % band_count], head, index, space, false);
            });
        }
        parallel(pool, jobs, [&](int job, int thread) {
            const Band& band = bands[job % band_count];
            const int head = job / band_count, count = band.rows * group();
            const Workspace space = workspace(thread);
            if (!split) gather(band, head, space);
            for (int query = 0; query < count; ++query) summary(space.summaries, query).clear(pages.padded_size());
            for (int index = band.visible.begin / kSegment; index * kSegment < band.visible.end; ++index) {
                if (split)
                    merge(space.summaries, parts + (size_t(job) * segments + index) * job_floats, count);
                else
                    attend(band, head, index, space, true);
            }
            finish(band, head, space.summaries);
        });
    }

    Summary summary(float* summaries, int query) const { return {summaries + query * summary_floats()}; }

    int64_t column_of(int head, int query) const { return (head * group() + query % group()) * pages.head_size; }

    void gather(const Band& band, int head, const Workspace& space) const {
        for (int query = 0; query < band.rows * group(); ++query) {
            const int row = band.first_row + query / group(), place = query % kTileQueries;
            const float* from = q[row] + column_of(head, query);
            float* to = space.queries + (query - place) * pages.head_size + place;
            for (int column = 0; column < pages.head_size; ++column)
                to[column * kTileQueries] = from[column] * float(scale * kLog2E);
            space.visible[query] = visible(row);
        }
    }

    // Merges one segment's summaries into the workspace's, or else replaces those.
    void attend(const Band& band, int head, int index, const Workspace& space, bool merging) const {
        Segment segment(pages, band.first_row, head, index, band.visible, float(softcap * kLog2E));
        const int count = band.rows * group();
        for (int first = 0; first < count; first += kTileQueries) {
            float* const summaries = summary(space.summaries, first).data;
            with_constant<kTileQueries>(count - first, [&]<int Queries>() {
                segment.attend<Queries>(space.queries + first * pages.head_size, space.visible + first,
                                        merging ? space.tile_summaries : summaries);
                if (merging) merge(summaries, space.tile_summaries, Queries);
            });
        }
    }

    void merge(float* summaries, float* next, int count) const {
        for (int query = 0; query < count; ++query)
            summary(summaries, query).merge(summary(next, query), pages.padded_size());
    }

    void finish(const Band& band, int head, float* summaries) const {
        const int size = int(pages.head_size);
        for (int query = 0; query < band.rows * group(); ++query) {
            const Summary result = summary(summaries, query);
            float* to = out[band.first_row + query / group()] + column_of(head, query);
            const float factor = 1 / result.total();
            for (int column = 0; column < size; column += kWidth)
                store(to + column, load(result.output() + column) * factor, size - column);
        }
    }
};

}  // namespace
