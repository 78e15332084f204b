// Attention of a flat batch over the paged cache: how the work is cut up and shared.
#pragma once

#include "segment.h"

namespace {

template <class Sheet>
struct Attention {
    Pages<Sheet> pages;
    Rows out, q;
    Indices cache_indices, first_visible, last_visible;
    Indices wanted;  // the rows to compute; with no data, all
    int64_t window;
    double scale, softcap;
    const float* sinks;  // a score for each query head that takes a share of the softmax and adds no value; or null
    Indices chosen;      // each row's `Chosen::bits`; with no data, attention is dense
    int64_t group_size;
    const float* biases;  // for each query head, a `DistanceBias` of twice `bias_reach` values; or null
    int64_t bias_reach;

    // Rows of one sequence that read each segment together.
    struct Band {
        int first_row, rows;
        Range visible;
        int origin;  // the sequence's first cache index, from which segments are counted

        // Only the segments that it sees, numbered from 0.
        int segment_start(int segment) const {
            return visible.begin - (visible.begin - origin) % kSegment + segment * kSegment;
        }
        Place place(int segment) const { return {first_row, segment_start(segment), visible}; }
        int segments() const { return divide_up(visible.end - segment_start(0), kSegment); }
    };

    // A band with all the query heads of one KV head.
    struct Job {
        const Band &band, &next_band;
        int head, queries;
    };

    // The most rows that a band may have, the count of bands, and the most queries and segments that any has.
    struct Sizes {
        int band_rows, bands = 0, queries = 0, segments = 0;
    };

    // A thread's memory for one job.
    struct Workspace {
        char* tiles;
        float *query, *summaries, *tile_summaries;
        int32_t* unpacked;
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
            const size_t bands_at = shared.add<Band>(sizes.bands),
                         parts_at = shared.add<float>(part_floats_ * parts * attention.job_count(sizes));
            char* const scratch = relume::shared_scratch(pool, shared.bytes);
            parts_ = reinterpret_cast<float*>(scratch + parts_at);
            Band* next = bands_ = reinterpret_cast<Band*>(scratch + bands_at);
            attention.cut_bands(sizes.band_rows, [&](const Band& band) { *next++ = band; });

            Carver own;
            const int size = attention.pages.padded_size();
            tiles_at_ = own.add<char>(sizes.queries / kTileQueries * QueryTile::bytes(size));
            query_at_ = own.add<float>(size);
            summaries_at_ = own.add<float>(part_floats_);
            tile_summaries_at_ = own.add<float>(kTileQueries * attention.summary_floats());
            unpacked_at_ = own.add<int32_t>(Segment<Sheet>::unpacked_words(attention.pages));
            thread_starts_ = relume::thread_scratch(pool, own.bytes);
        }

        Job operator[](int index) const {
            const Band& band = bands_[index % band_count_];
            return {band, bands_[(index + 1) % band_count_], index / band_count_, band.rows * group_};
        }

        float* part(int job, int segment) const {
            return parts_ + (size_t(job) * parts_a_job_ + segment) * part_floats_;
        }

        Workspace workspace(int thread) const {
            char* const start = thread_starts_[thread];
            const auto floats = [&](size_t offset) { return reinterpret_cast<float*>(start + offset); };
            return {start + tiles_at_, floats(query_at_), floats(summaries_at_), floats(tile_summaries_at_),
                    reinterpret_cast<int32_t*>(start + unpacked_at_)};
        }

      private:
        const int band_count_, group_, parts_a_job_;
        const size_t part_floats_;
        Band* bands_;
        float* parts_;
        char* const* thread_starts_;
        size_t tiles_at_, query_at_, summaries_at_, tile_summaries_at_, unpacked_at_;
    };

    static constexpr int kJobsAThread = 4;
    static constexpr size_t kMostPartBytes = 64 << 20;

    // However the work is cut, the bits are the same.
    void run(Pool& pool) const {
        const int threads = relume::thread_count(pool), enough = kJobsAThread * threads;
        // A tall band unpacks each segment for more queries, but there must be jobs for all threads.
        int tiles = 32;
        while (tiles > 4 && divide_up(wanted_count(), rows_in(tiles)) * pages.heads < 2 * enough) tiles /= 2;
        Sizes sizes = {rows_in(tiles)};
        cut_bands(sizes.band_rows, [&](const Band& band) {
            ++sizes.bands;
            sizes.queries = most(sizes.queries, round_up(band.rows * group(), kTileQueries));
            sizes.segments = most(sizes.segments, band.segments());
        });
        // With few jobs, as when one long sequence is decoded, segments are shared out too.
        const size_t part_bytes = sizeof(float) * job_count(sizes) * sizes.segments * sizes.queries * summary_floats();
        if (sizes.segments > 1 && threads > 1 && job_count(sizes) < enough && part_bytes <= kMostPartBytes)
            share_segments(pool, sizes, most(1, job_count(sizes) * sizes.segments / (2 * enough)));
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

    // Any thread summarises any `stretch` of segments, and then each job's summaries are merged in order.
    void share_segments(Pool& pool, Sizes sizes, int stretch) const {
        const Jobs jobs(*this, pool, sizes, sizes.segments);
        const int stretches = divide_up(sizes.segments, stretch);
        parallel(pool, job_count(sizes) * stretches, [&](int task, int thread) {
            const int index = task / stretches, first = task % stretches * stretch;
            const Job job = jobs[index];
            const Workspace space = jobs.workspace(thread);
            gather(job, space);
            for (int segment = first; segment < least(first + stretch, job.band.segments()); ++segment)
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

    int wanted_count() const { return wanted.data ? wanted.count() : q.count(); }
    int wanted_row(int index) const { return wanted.data ? *wanted[index] : index; }
    int job_count(Sizes sizes) const { return sizes.bands * int(pages.heads); }
    int group() const { return int(q.width / (pages.heads * pages.head_size)); }
    int rows_in(int tiles) const { return most(1, tiles * kTileQueries / group()); }
    int summary_floats() const { return Summary::floats(pages.padded_value_size()); }

    Range visible(int row) const {
        const int in_window = window ? int(*cache_indices[row] - window + 1) : 0;
        return {most(in_window, *first_visible[row]), *last_visible[row] + 1};
    }

    bool same_sequence(int row, int other) const {
        return *pages.table_starts[row] == *pages.table_starts[other] && *first_visible[row] == *first_visible[other];
    }

    // Calls `found(band)` for each band.
    template <class Found>
    void cut_bands(int band_rows, Found found) const {
        for (int next = 0; next < wanted_count();) {
            const int first = wanted_row(next);
            Band band = {first, 0, visible(first), *first_visible[first]};
            for (; next < wanted_count() && band.rows < band_rows; ++next, ++band.rows) {
                const int row = wanted_row(next);
                if (row != first + band.rows || !same_sequence(row, first)) break;
                band.visible = band.visible.around(visible(row));
            }
            found(band);
        }
    }

    Summary summary(float* summaries, int query) const { return {summaries + query * summary_floats()}; }

    int row_of(const Job& job, int query) const { return job.band.first_row + query / group(); }
    int head_of(const Job& job, int query) const { return job.head * group() + query % group(); }

    float* columns_of(const Rows& rows, int64_t size, const Job& job, int query) const {
        return rows[row_of(job, query)] + head_of(job, query) * size;
    }

    Chosen chosen_by(int row) const { return {chosen.data ? chosen[row] : nullptr, int(group_size)}; }

    DistanceBias bias_of(int row, int head) const {
        return {biases ? biases + (2 * head + 1) * bias_reach : nullptr, *cache_indices[row], int(bias_reach)};
    }

    QueryTile& tile_of(const Workspace& space, int query) const {
        return *reinterpret_cast<QueryTile*>(space.tiles +
                                             query / kTileQueries * QueryTile::bytes(pages.padded_size()));
    }

    // A head's columns lie a whole row apart, too far for the CPU to foresee.
    INLINE void prefetch_later_head(const Rows& rows, int64_t size, const Job& job, int query) const {
        const int later = query + 8;
        if (later >= job.queries) return;
        const float* const head = columns_of(rows, size, job, later);
        for (int column = 0; column < size; column += kWidth) prefetch(uintptr_t(head + column));
    }

    // Lays the queries out a tile at a time.
    void gather(const Job& job, const Workspace& space) const {
        for (int query = 0; query < job.queries; ++query) {
            const int place = query % kTileQueries;
            prefetch_later_head(q, pages.head_size, job, query);
            Sheet::turn(pages.pad(space.query, columns_of(q, pages.head_size, job, query)), pages.padded_size());
            tile_of(space, query).set(place, space.query, pages.padded_size(), float(scale * kLog2E));
            tile_of(space, query).visible[place] = visible(row_of(job, query));
            tile_of(space, query).chosen[place] = chosen_by(row_of(job, query));
            tile_of(space, query).bias[place] = bias_of(row_of(job, query), head_of(job, query));
        }
    }

    // Writes one segment's summaries to `part`. Without one, it merges them into the workspace's.
    void attend(const Job& job, int index, const Workspace& space, float* part) const {
        const Band& band = job.band;
        const Place later = index + 1 < band.segments() ? band.place(index + 1) : job.next_band.place(0);
        const bool unpacks = job.queries > 2 * kTileQueries || !Sheet::kOwnValues;
        const Chosen needed = band.rows == 1 && !unpacks ? chosen_by(band.first_row) : Chosen{};
        Segment<Sheet> segment(pages, job.head, band.place(index), later, needed, float(softcap * kLog2E));
        if (unpacks) segment.unpack(space.unpacked);
        for (int first = 0; first < job.queries; first += kTileQueries) {
            with_constant<kTileQueries>(job.queries - first, [&]<int Queries>() {
                segment.template attend<Queries>(tile_of(space, first),
                                                 part ? summary(part, first).data : space.tile_summaries);
                if (!part) merge(summary(space.summaries, first).data, space.tile_summaries, Queries);
            });
        }
    }

    void clear(float* summaries, int count) const {
        for (int query = 0; query < count; ++query) summary(summaries, query).clear(pages.padded_value_size());
    }

    void merge(float* summaries, float* next, int count) const {
        for (int query = 0; query < count; ++query)
            summary(summaries, query).merge(summary(next, query), pages.padded_value_size());
    }

    void finish(const Job& job, float* summaries) const {
        const int size = int(pages.value_size);
        for (int query = 0; query < job.queries; ++query) {
            prefetch_later_head(out, size, job, query);
            const Summary result = summary(summaries, query);
            float* to = columns_of(out, size, job, query);
            const float sunk = sinks ? exp(Floats(sinks[head_of(job, query)] - result.peak() / kLog2E)).part[0][0] : 0;
            const float factor = 1 / (result.total() + sunk);
            for (int column = 0; column < size; column += kWidth)
                store(to + column, load(result.output() + column) * factor, size - column);
        }
    }
};

}  // namespace
