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

    // Rows of one sequence that read each segment together.
    struct Band {
        int first_row, rows;
        Range visible;
        int origin;  // the sequence's first cache index, from which segments are counted

        // Only the segments that it sees, numbered from 0.
        int segment_start(int segment) const {
            return visible.begin - (visible.begin - origin) % kSegment + segment * kSegment;
        }
        int segments() const { return divide_up(visible.end - segment_start(0), kSegment); }
    };

    // A band with all the query heads of one KV head.
    struct Job {
        const Band& band;
        int head, queries;
    };

    // The count of bands, and the most queries and segments that any has.
    struct Sizes {
        int bands = 0, queries = 0, segments = 0;
    };

    // A thread's memory for one job.
    struct Workspace {
        float *queries, *summaries, *tile_summaries;
        Range* visible;
    };

    // The jobs, and the scratch memory that they run in.
    class Jobs {
      public:
        // Each job gets room for `parts` summaries of each query, which all threads can reach.
        Jobs(const Attention& attention, Pool& pool, Sizes sizes, int parts)
            : band_count_(sizes.bands),
              group_(attention.group()),
              parts_a_job_(parts),
              part_floats_(size_t(sizes.queries) * attention.summary_floats()) {
            Carver shared;
            const size_t bands_at = shared.add<Band>(band_count_),
                         parts_at = shared.add<float>(part_floats_ * parts * attention.job_count(sizes));
            char* const scratch = relume::shared_scratch(pool, shared.bytes);
            parts_ = reinterpret_cast<float*>(scratch + parts_at);
            Band* next = bands_ = reinterpret_cast<Band*>(scratch + bands_at);
            attention.cut_bands([&](const Band& band) { *next++ = band; });

            Carver own;
            queries_at_ = own.add<float>(sizes.queries * attention.pages.head_size);
            summaries_at_ = own.add<float>(part_floats_);
            tile_summaries_at_ = own.add<float>(kTileQueries * attention.summary_floats());
            visible_at_ = own.add<Range>(sizes.queries);
            thread_starts_ = relume::thread_scratch(pool, own.bytes);
        }

        Job operator[](int index) const {
            const Band& band = bands_[index % band_count_];
            return {band, index / band_count_, band.rows * group_};
        }

        float* part(int job, int segment) const {
            return parts_ + (size_t(job) * parts_a_job_ + segment) * part_floats_;
        }

        Workspace workspace(int thread) const {
            char* const start = thread_starts_[thread];
            const auto floats = [&](size_t offset) { return reinterpret_cast<float*>(start + offset); };
            return {floats(queries_at_), floats(summaries_at_), floats(tile_summaries_at_),
                    reinterpret_cast<Range*>(start + visible_at_)};
        }

      private:
        const int band_count_, group_, parts_a_job_;
        const size_t part_floats_;
        Band* bands_;
        float* parts_;
        char* const* thread_starts_;
        size_t queries_at_, summaries_at_, tile_summaries_at_, visible_at_;
    };

    void run(Pool& pool) const {
        Sizes sizes;
        cut_bands([&](const Band& band) {
            ++sizes.bands;
            sizes.queries = most(sizes.queries, round_up(band.rows * group(), kTileQueries));
            sizes.segments = most(sizes.segments, band.segments());
        });
        // With few jobs, as when one long sequence is decoded, segments are shared out too. The bits are the same.
        const int threads = relume::thread_count(pool);
        if (sizes.segments > 1 && threads > 1 && job_count(sizes) < 4 * threads)
            share_segments(pool, sizes);
        else
            share_jobs(pool, sizes);
    }

    // A thread takes a job through all its segments.
    void share_jobs(Pool& pool, Sizes sizes) const {
        const Jobs jobs(*this, pool, sizes, 0);
        parallel(pool, job_count(sizes), [&](int index, int thread) {
            const Job job = jobs[index];
            const Workspace space = jobs.workspace(thread);
            gather(job, space);
            clear(space.summaries, job.queries);
            for (int segment = 0; segment < job.band.segments(); ++segment) attend(job, segment, space, nullptr);
            finish(job, space.summaries);
        });
    }

    // Any thread summarises any segment, and then each job's summaries are merged in order.
    void share_segments(Pool& pool, Sizes sizes) const {
        const Jobs jobs(*this, pool, sizes, sizes.segments);
        parallel(pool, job_count(sizes) * sizes.segments, [&](int task, int thread) {
            const int index = task / sizes.segments, segment = task % sizes.segments;
            const Job job = jobs[index];
            if (segment >= job.band.segments()) return;
            const Workspace space = jobs.workspace(thread);
            gather(job, space);
            attend(job, segment, space, jobs.part(index, segment));
        });
        parallel(pool, job_count(sizes), [&](int index, int thread) {
            const Job job = jobs[index];
            float* const summaries = jobs.workspace(thread).summaries;
            clear(summaries, job.queries);
            for (int segment = 0; segment < job.band.segments(); ++segment)
                merge(summaries, jobs.part(index, segment), job.queries);
            finish(job, summaries);
        });
    }

    int job_count(Sizes sizes) const { return sizes.bands * int(pages.heads); }
    int group() const { return int(q.width / (pages.heads * pages.head_size)); }
    int band_rows() const { return most(1, 8 * kTileQueries / group()); }
    int summary_floats() const { return Summary::floats(pages.padded_size()); }

    Range visible(int row) const {
        const int in_window = window ? int(*cache_indices[row] - window + 1) : 0;
        return {most(in_window, *first_visible[row]), *last_visible[row] + 1};
    }

    bool same_sequence(int row, int other) const {
        return *pages.table_starts[row] == *pages.table_starts[other] && *first_visible[row] == *first_visible[other];
    }

    // Calls `found(band)` for each band.
    template <class Found>
    void cut_bands(Found found) const {
        for (int row = 0; row < q.count();) {
            Band band = {row, 0, visible(row), *first_visible[row]};
            for (; row < q.count() && band.rows < band_rows() && same_sequence(row, band.first_row); ++row) {
                band.visible = band.visible.around(visible(row));
                ++band.rows;
            }
            found(band);
        }
    }

    Summary summary(float* summaries, int query) const { return {summaries + query * summary_floats()}; }

    int64_t column_of(int head, int query) const { return (head * group() + query % group()) * pages.head_size; }

    // Scales the queries, and lays them out a tile at a time.
    void gather(const Job& job, const Workspace& space) const {
        for (int query = 0; query < job.queries; ++query) {
            const int row = job.band.first_row + query / group(), place = query % kTileQueries;
            const float* from = q[row] + column_of(job.head, query);
            float* to = space.queries + (query - place) * pages.head_size + place;
            for (int column = 0; column < pages.head_size; ++column)
                to[column * kTileQueries] = from[column] * float(scale * kLog2E);
            space.visible[query] = visible(row);
        }
    }

    // Writes one segment's summaries to `part`. Without one, it merges them into the workspace's.
    void attend(const Job& job, int index, const Workspace& space, float* part) const {
        const Band& band = job.band;
        Segment segment(pages, band.first_row, job.head, band.segment_start(index), band.visible,
                        float(softcap * kLog2E));
        for (int first = 0; first < job.queries; first += kTileQueries) {
            with_constant<kTileQueries>(job.queries - first, [&]<int Queries>() {
                segment.attend<Queries>(space.queries + first * pages.head_size, space.visible + first,
                                        part ? summary(part, first).data : space.tile_summaries);
                if (!part) merge(summary(space.summaries, first).data, space.tile_summaries, Queries);
            });
        }
    }

    void clear(float* summaries, int count) const {
        for (int query = 0; query < count; ++query) summary(summaries, query).clear(pages.padded_size());
    }

    void merge(float* summaries, float* next, int count) const {
        for (int query = 0; query < count; ++query)
            summary(summaries, query).merge(summary(next, query), pages.padded_size());
    }

    void finish(const Job& job, float* summaries) const {
        const int size = int(pages.head_size);
        for (int query = 0; query < job.queries; ++query) {
            const Summary result = summary(summaries, query);
            float* to = out[job.band.first_row + query / group()] + column_of(job.head, query);
            const float factor = 1 / result.total();
            for (int column = 0; column < size; column += kWidth)
                store(to + column, load(result.output() + column) * factor, size - column);
        }
    }
};

}  // namespace
