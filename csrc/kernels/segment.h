// Attention of a few queries over one segment of 256 cache indices.
//
// A query and a segment give a `Summary`, from a fresh state, and summaries merge left to right. So a result
// does not depend on which queries or segments are computed together, nor on the size of a block.
// Scores are in base 2: the queries and the soft cap come multiplied by log2(e).
#pragma once

#include "math.h"
#include "pages.h"

namespace {

constexpr int kSegment = 256;
constexpr int kTileQueries = least(kFloatTokens, 6);

// Softmax-weighted values, not yet divided by the sum of the weights. It is stored as floats: a header vector,
// then the padded head.
struct Summary {
    float* data;

    static int floats(int padded_size) { return kWidth + padded_size; }
    float& peak() const { return data[0]; }
    float& total() const { return data[1]; }
    float* output() const { return data + kWidth; }

    void clear(int padded_size) const {
        for (int column = 0; column < floats(padded_size); column += kWidth) store(data + column, Floats(0.0f));
        peak() = -kInfinity;
    }

    void merge(Summary next, int padded_size) const {
        if (next.total() == 0) return;  // it saw no key
        const float top = kLarger(peak(), next.peak()), mine = exp2_of(peak() - top), its = exp2_of(next.peak() - top);
        peak() = top;
        total() = total() * mine + next.total() * its;
        for (int column = 0; column < padded_size; column += kWidth)
            store(output() + column, fma(load(output() + column), mine, load(next.output() + column) * its));
    }
};

class Segment {
    // Sheets may hang over either end of the segment.
    static constexpr int kScoreStride = kSegment + 2 * kWidth;

  public:
    // It starts at cache index `begin`. `wanted` covers all that the queries see.
    Segment(const Pages& pages, int row, int head, int begin, Range wanted, float softcap)
        : range_{begin, begin + kSegment},
          head_size_(int(pages.head_size)),
          padded_size_(pages.padded_size()),
          softcap_(softcap) {
        const Range here = wanted.within(range_);
        for (int next = here.begin; next < here.end; ++count_) {
            sheets_[count_] = pages.find(row, head, next);
            upcoming_[count_] = pages.find(row, head, next + kSegment < wanted.end ? next + kSegment : next).keys;
            next = sheets_[count_].first + sheets_[count_].tokens;
        }
    }

    // `queries` holds `kTileQueries` floats for each column. The summaries lie end to end.
    template <int Queries>
    void attend(const float* queries, const Range* visible, float* summaries) {
        const int stride = Summary::floats(padded_size_);
        Range own[Queries], any = {range_.end, range_.begin}, all = range_;
        for (int q = 0; q < Queries; ++q) {
            Summary{summaries + q * stride}.clear(padded_size_);
            own[q] = visible[q].within(range_);
            if (!own[q].empty()) any = any.around(own[q]);
            all = all.within(own[q]);
        }
        if (any.empty()) return;
        score<Queries>(queries, any);
        if (all.empty()) all = {range_.end, range_.end};
        // Each query sums its keys in order: those before the shared ones, the shared ones, and those after.
        for (int q = 0; q < Queries; ++q) {
            if (own[q].empty()) continue;
            soften(q, own[q], {summaries + q * stride});
            weigh<1>(q, {own[q].begin, least(own[q].end, all.begin)}, summaries);
        }
        weigh<Queries>(0, all, summaries);
        for (int q = 0; q < Queries; ++q) weigh<1>(q, {all.end, own[q].end}, summaries);
    }

  private:
    float* scores(int query, int index) { return scores_ + query * kScoreStride + kWidth + (index - range_.begin); }

    // Calls `body.operator()<N>(first)` to cover `count` vectors, N at a time where the registers allow.
    template <int Queries, class Body>
    static INLINE void in_bundles(int count, Body body) {
        constexpr int kRoom = kFloatAccumulators / Queries, kBundle = kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
        int first = 0;
        for (; first + kBundle <= count; first += kBundle) body.template operator()<kBundle>(first);
        if constexpr (kBundle > 1)
            for (; first < count; ++first) body.template operator()<1>(first);
    }

    template <int Queries>
    OUTLINE void score(const float* queries, Range range) {
        int count = count_;
        while (sheets_[count - 1].first >= range.end) --count;
        in_bundles<Queries>(count, [&]<int Sheets>(int first) INLINE_LAMBDA {
            const Half* keys[Sheets];
            uintptr_t values[Sheets], next_keys[Sheets];
            Floats sums[Sheets][Queries];
            UNROLL
            for (int s = 0; s < Sheets; ++s) {
                keys[s] = sheets_[first + s].keys;
                values[s] = uintptr_t(keys[s] + padded_size_ * kWidth);
                next_keys[s] = uintptr_t(sheets_[least(first + Sheets + s, count - 1)].keys);
                UNROLL
                for (int q = 0; q < Queries; ++q) sums[s][q] = 0.0f;
            }
            for (size_t column = 0; column < size_t(head_size_); ++column) {
                UNROLL
                for (int s = 0; s < Sheets; ++s) {
                    prefetch(values[s] + column * sizeof(Half) * kWidth);
                    prefetch(next_keys[s] + column * sizeof(Half) * kWidth);
                    const Floats key = load_f16(keys[s] + column * kWidth);
                    UNROLL
                    for (int q = 0; q < Queries; ++q) {
                        sums[s][q] = fma(key, queries[column * kTileQueries + q], sums[s][q]);
                    }
                }
            }
            UNROLL
            for (int s = 0; s < Sheets; ++s) {
                UNROLL
                for (int q = 0; q < Queries; ++q) store(scores(q, sheets_[first + s].first), sums[s][q]);
            }
        });
    }

    // Turns one query's scores into weights. What lies outside `range` is overwritten, never computed with.
    void soften(int query, Range range, Summary summary) {
        const int begin = range.begin - (range.begin - range_.begin) % kWidth;  // lanes count from the segment's start
        const int length = round_up(range.end - begin, kWidth);
        float* const row = scores(query, begin);
        if (softcap_ != 0)
            for (int i = 0; i < length; i += kWidth) store(row + i, soft_cap(load(row + i), softcap_));
        for (int i = 0; i < range.begin - begin; ++i) row[i] = -kInfinity;
        for (int i = range.end - begin; i < length; ++i) row[i] = -kInfinity;
        Floats peaks = -kInfinity, totals = 0.0f;
        for (int i = 0; i < length; i += kWidth) peaks = max(peaks, load(row + i));
        const float peak = reduce(peaks, kLarger);
        for (int i = 0; i < length; i += kWidth) {
            const Floats weights = exp2(load(row + i) - peak);
            store(row + i, weights);
            totals = totals + weights;
        }
        summary.peak() = peak;
        summary.total() = reduce(totals, kAdd);
    }

    // Adds the weighted values of `range` to the outputs of `Queries` queries, starting with `query`.
    template <int Queries>
    OUTLINE void weigh(int query, Range range, float* summaries) {
        if (range.empty()) return;
        const int stride = Summary::floats(padded_size_);
        const Sheet* start = sheets_;
        while (start->first + start->tokens <= range.begin) ++start;
        in_bundles<Queries>(padded_size_ / kWidth, [&]<int Squares>(int first) INLINE_LAMBDA {
            float* const out = Summary{summaries + query * stride}.output() + first * kWidth;
            Floats sums[Squares][Queries];
            UNROLL
            for (int s = 0; s < Squares; ++s) {
                UNROLL
                for (int q = 0; q < Queries; ++q) sums[s][q] = load(out + q * stride + s * kWidth);
            }
            for (const Sheet* sheet = start; sheet < sheets_ + count_ && sheet->first < range.end; ++sheet) {
                const Range part = range.within({sheet->first, sheet->first + sheet->tokens});
                const Half* values =
                    sheet->keys + (padded_size_ + part.begin - sheet->first) * kWidth + first * kSquare;
                const float *weights = scores(query, part.begin), *end = scores(query, part.end);
                const uintptr_t ahead =
                    uintptr_t(upcoming_[sheet - sheets_]) - uintptr_t(sheet->keys + padded_size_ * kWidth);
                for (; weights < end; ++weights, values += kWidth) {
                    UNROLL
                    for (int s = 0; s < Squares; ++s) {
                        prefetch(uintptr_t(values + s * kSquare) + ahead);
                        const Floats value = load_f16(values + s * kSquare);
                        UNROLL
                        for (int q = 0; q < Queries; ++q) {
                            sums[s][q] = fma(value, weights[q * kScoreStride], sums[s][q]);
                        }
                    }
                }
            }
            UNROLL
            for (int s = 0; s < Squares; ++s) {
                UNROLL
                for (int q = 0; q < Queries; ++q) store(out + q * stride + s * kWidth, sums[s][q]);
            }
        });
    }

    alignas(64) float scores_[kTileQueries * kScoreStride];
    Sheet sheets_[kSegment];
    const Half* upcoming_[kSegment];  // the next segment's keys, prefetched while this one's values are summed
    int count_ = 0;
    const Range range_;
    const int head_size_, padded_size_;
    const float softcap_;
};

}  // namespace
