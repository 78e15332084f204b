// Attention of a few queries over one segment of 256 cache indices.
//
// A query and a segment give a `Summary`, from a fresh state, and summaries merge left to right. So a result
// does not depend on which queries or segments are computed together, nor on the size of a block.
// Scores are in base 2: the queries' steps and the soft cap come multiplied by log2(e).
#pragma once

#include "pages.h"
#include "selection.h"
#include "transpose.h"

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

// What one query adds to its scores, by how far a key is from it. The values in the vector at either end are alike.
struct DistanceBias {
    const float* middle;  // null if it adds nothing
    int index, reach;

    INLINE Floats from(int key) const { return load(middle + most(-reach, least(key - index, reach - kWidth))); }
};

// Up to `kTileQueries` queries, as int16.
struct QueryTile {
    Range visible[kTileQueries];
    Chosen chosen[kTileQueries];
    DistanceBias bias[kTileQueries];
    float steps[kTileQueries];

    static size_t bytes(int padded_size) { return sizeof(QueryTile) + padded_size * kTileQueries * sizeof(int16_t); }

    // Each two columns of all the queries lie together, after the fields above.
    const char* pair(size_t index, int query) const {
        return reinterpret_cast<const char*>(this + 1) + (index * kTileQueries + query) * sizeof(int32_t);
    }

    void set(int query, const float* values, int size, float scale) {
        const float step = step_for_int16(values, size);
        steps[query] = step * scale;
        for (int column = 0; column < size; column += kWidth) {
            int32_t rounded[kWidth];
            store(rounded, bits_of(fma(load(values + column), inverse_power(step), kRounder)));
            UNROLL
            for (int i = 0; i < kWidth; i += 2)
                write(const_cast<char*>(pair((column + i) / 2, query)), (rounded[i] & 0xFFFF) | rounded[i + 1] << 16);
        }
    }
};

// Where a segment lies: in the sequence of the batch's row `row`, from cache index `begin`.
struct Place {
    int row, begin;
    Range wanted;  // all that the queries see, also of other segments
};

template <class Sheet>
class Segment {
    using Code = typename Sheet::Code;
    using Found = FoundSheet<Sheet>;
    // Sheets may hang over either end of the segment.
    static constexpr int kScoreStride = kSegment + 2 * kWidth;

  public:
    // The keys of `later`, which is likely to be computed next, are prefetched on the way.
    // Sheets that hold nothing of `chosen` are left out, which changes no bit; the segment cannot then be unpacked.
    Segment(const Pages<Sheet>& pages, int head, Place place, Place later, Chosen chosen, float softcap)
        : range_{place.begin, place.begin + kSegment},
          size_(pages.padded_size()),
          value_size_(pages.padded_value_size()),
          softcap_(softcap) {
        const Range here = place.wanted.within(range_);
        for (int next = here.begin; next < here.end;) {
            const Found found = sheets_[count_] = pages.find(place.row, head, next);
            const int ahead = next - place.begin + later.begin;
            upcoming_[count_] = later.wanted.holds(ahead) ? pages.find(later.row, head, ahead).sheet : found.sheet;
            next = found.first + found.tokens;
            count_ += chosen.any_of(here.within({found.first, next}));
            if constexpr (Sheet::kValueSteps) store(value_steps(found.first), load(found.sheet->value_steps));
        }
    }

    // The room that `unpack` needs. Each block may end in a short sheet.
    static size_t unpacked_words(const Pages<Sheet>& pages) {
        const int sheets = least(kSegment, kSegment / kWidth + kSegment / int(pages.block_size) + 4);
        return size_t(kSegment + sheets * kWidth / 2) * pages.padded_size();
    }

    // Turns the values into rows of floats, and the keys into pairs. It pays when several tiles follow.
    OUTLINE void unpack(int32_t* room) {
        unpacked_values_ = reinterpret_cast<float*>(room);
        int32_t* pairs = unpacked_keys_ = room + kSegment * size_;
        for (int index = 0; index < count_; ++index) {
            const Found& found = sheets_[index];
            const auto keys = found.sheet->keys();
            for (size_t four = 0; four < size_t(size_) / 4; ++four, pairs += 2 * kWidth) {
                prefetch_four(least(index + 1, count_ - 1), index + 2, four);
                store(pairs, keys.pair(four, 0));
                store(pairs + kWidth, keys.pair(four, 1));
            }
            if constexpr (Sheet::kOwnValues)
                unpack_values(found);
            else
                unpack_keys_as_values(found);
        }
    }

    // The summaries lie end to end.
    template <int Queries>
    void attend(const QueryTile& tile, float* summaries) {
        const int stride = Summary::floats(value_size_);
        Range own[Queries], any = {range_.end, range_.begin}, all = range_;
        for (int q = 0; q < Queries; ++q) {
            Summary{summaries + q * stride}.clear(value_size_);
            own[q] = tile.visible[q].within(range_);
            if (!own[q].empty()) any = any.around(own[q]);
            all = all.within(own[q]);
        }
        if (any.empty() || !count_) return;
        if (!Sheet::kOwnValues || unpacked_keys_)
            score<Queries, true>(tile, any);
        else
            score<Queries, false>(tile, any);
        if (all.empty()) all = {range_.end, range_.end};
        // All peaks come first, so that no query's weights wait for its own.
        for (int q = 0; q < Queries; ++q)
            if (!own[q].empty()) Summary{summaries + q * stride}.peak() = mask(q, own[q], tile.chosen[q], tile.bias[q]);
        for (int q = 0; q < Queries; ++q)
            if (Summary{summaries + q * stride}.peak() != -kInfinity) soften(q, own[q], {summaries + q * stride});
        // Each query sums its keys in order: those before the shared ones, the shared ones, and those after.
        for (int q = 0; q < Queries; ++q)
            if (own[q].begin < all.begin) weigh<1>(q, {own[q].begin, least(own[q].end, all.begin)}, summaries);
        weigh<Queries>(0, all, summaries);
        for (int q = 0; q < Queries; ++q)
            if (own[q].end > all.end) weigh<1>(q, {all.end, own[q].end}, summaries);
    }

  private:
    float* scores(int query, int index) { return scores_ + query * kScoreStride + kWidth + (index - range_.begin); }

    float* value_steps(int index) { return scores(kTileQueries, index); }
    Code* values_of(Sheet* sheet) const { return sheet->codes() + size_ * kWidth; }
    float* unpacked_row(int index) const { return unpacked_values_ + (index - range_.begin) * value_size_; }

    INLINE void unpack_values(const Found& found) {
        const Range part = range_.within({found.first, found.first + found.tokens});
        for (int token = part.begin; token < part.end; ++token) {
            const Code* const values = values_of(found.sheet) + (token - found.first) * kWidth;
            for (int column = 0; column < value_size_; column += kWidth)
                store(unpacked_row(token) + column, Sheet::load_values(values + column * kWidth));
        }
    }

    INLINE void unpack_keys_as_values(const Found& found) {
        const Range part = range_.within({found.first, found.first + found.tokens});
        for (int column = 0; column < value_size_; column += kWidth) {
            Floats square[kWidth];
            UNROLL
            for (int i = 0; i < kWidth; ++i)
                square[i] = Sheet::load_values(found.sheet->codes() + (column + i) * kWidth);
            transpose(square);
            for (int token = part.begin; token < part.end; ++token)
                store(unpacked_row(token) + column, square[token - found.first]);
        }
    }

    // Asks for four columns' worth of one sheet's values, and of a later sheet's keys.
    INLINE void prefetch_four(int index, int later, size_t four) const {
        UNROLL
        for (size_t line = 0; line < sizeof(Code); ++line) {
            const size_t offset = (four * sizeof(Code) + line) * 64;
            if constexpr (Sheet::kOwnValues) prefetch(uintptr_t(values_of(sheets_[index].sheet)) + offset);
            prefetch(uintptr_t(sheets_[least(later, count_ - 1)].sheet) + offset);
        }
    }

    // Calls `body.operator()<N>(first)` to cover `count` vectors, N at a time where the registers allow.
    template <int Queries, class Body>
    static INLINE void in_bundles(int count, Body body) {
        constexpr int kRoom = kFloatAccumulators / Queries, kBundle = kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1;
        int first = 0;
        for (; first + kBundle <= count; first += kBundle) body.template operator()<kBundle>(first);
        if constexpr (kBundle > 1)
            for (; first < count; ++first) body.template operator()<1>(first);
    }

    template <bool Unpacked>
    INLINE auto keys_of(int index) const {
        if constexpr (Unpacked)
            return UnpackedKeys{unpacked_keys_ + size_t(index) * size_ / 2 * kWidth};
        else
            return sheets_[index].sheet->keys();
    }

    template <int Queries, bool Unpacked>
    OUTLINE void score(const QueryTile& tile, Range range) {
        int count = count_;
        while (sheets_[count - 1].first >= range.end) --count;
        in_bundles<Queries>(count, [&]<int Sheets>(int first) INLINE_LAMBDA {
            decltype(keys_of<Unpacked>(0)) keys[Sheets];
            Ints sums[Sheets][Queries];
            UNROLL
            for (int s = 0; s < Sheets; ++s) {
                keys[s] = keys_of<Unpacked>(first + s);
                UNROLL
                for (int q = 0; q < Queries; ++q) sums[s][q] = 0;
            }
            for (size_t four = 0; four < size_t(size_) / 4; ++four) {
                UNROLL
                for (int odd = 0; odd < 2; ++odd) {
                    Ints pairs[Sheets];
                    UNROLL
                    for (int s = 0; s < Sheets; ++s) {
                        if (!Unpacked && !odd) prefetch_four(first + s, first + Sheets + s, four);
                        pairs[s] = keys[s].pair(four, odd);
                    }
                    UNROLL
                    for (int q = 0; q < Queries; ++q) {
                        const int32_t query = read<int32_t>(tile.pair(2 * four + odd, q));
                        UNROLL
                        for (int s = 0; s < Sheets; ++s) sums[s][q] = add_pair_products(sums[s][q], pairs[s], query);
                    }
                }
            }
            UNROLL
            for (int s = 0; s < Sheets; ++s) {
                const Floats key_steps = load(sheets_[first + s].sheet->key_steps);
                float* const to = scores(0, sheets_[first + s].first);
                UNROLL
                for (int q = 0; q < Queries; ++q)
                    store(to + q * kScoreStride, to_floats(sums[s][q]) * key_steps * tile.steps[q]);
            }
        });
    }

    // The whole vectors around `range`. Lanes count from the segment's start.
    Range in_vectors(Range range) const {
        const int begin = range.begin - (range.begin - range_.begin) % kWidth;
        return {begin, begin + round_up(range.end - begin, kWidth)};
    }

    // Overwrites one query's scores that are outside `range` or not chosen. Returns the largest of the rest.
    INLINE float mask(int query, Range range, Chosen chosen, const DistanceBias& bias) {
        const Range whole = in_vectors(range);
        float *const begin = scores(query, whole.begin), *const end = scores(query, whole.end);
        if (softcap_ != 0)
            for (float* at = begin; at < end; at += kWidth) store(at, soft_cap(load(at), softcap_));
        if (bias.middle)
            for (int key = whole.begin; key < whole.end; key += kWidth)
                store(scores(query, key), fma(bias.from(key), kLog2E, load(scores(query, key))));
        for (float* at = begin; at < scores(query, range.begin); ++at) *at = -kInfinity;
        for (float* at = scores(query, range.end); at < end; ++at) *at = -kInfinity;
        if (chosen.bits) mask_groups(query, range, chosen);
        Floats peaks = -kInfinity;
        for (const float* at = begin; at < end; at += kWidth) peaks = max(peaks, load(at));
        return reduce(peaks, kLarger);
    }

    OUTLINE void mask_groups(int query, Range range, Chosen chosen) {
        const int size = chosen.group_size;
        for (int group = range.begin / size; group * size < range.end; ++group) {
            const Range tokens = range.within({group * size, (group + 1) * size});
            if (chosen.has(group)) continue;
            for (int token = tokens.begin; token < tokens.end; ++token) *scores(query, token) = -kInfinity;
        }
    }

    // Turns one query's scores into the weights of the stored values.
    INLINE void soften(int query, Range range, Summary summary) {
        const Range whole = in_vectors(range);
        const float peak = summary.peak(), *steps = value_steps(whole.begin);
        Floats totals = 0.0f;
        for (float *at = scores(query, whole.begin), *end = scores(query, whole.end); at < end;
             at += kWidth, steps += kWidth) {
            const Floats weights = exp2(load(at) - peak);
            store(at, Sheet::kValueSteps ? weights * load(steps) : weights);
            totals = totals + weights;
        }
        summary.total() = reduce(totals, kAdd);
    }

    template <int Squares, int Queries>
    INLINE void add_unpacked_values(Floats (&sums)[Squares][Queries], int query, Range range, int column) {
        const float* values = unpacked_row(range.begin) + column;
        const float *weights = scores(query, range.begin), *end = scores(query, range.end);
        for (; weights < end; ++weights, values += value_size_) {
            UNROLL
            for (int s = 0; s < Squares; ++s) add_value(sums[s], load(values + s * kWidth), weights);
        }
    }

    template <int Squares, int Queries>
    INLINE void add_stored_values(Floats (&sums)[Squares][Queries], int query, Range range, int offset) {
        const Found* found = sheets_;
        while (found < sheets_ + count_ && found->first + found->tokens <= range.begin) ++found;
        for (; found < sheets_ + count_ && found->first < range.end; ++found) {
            const Range part = range.within({found->first, found->first + found->tokens});
            const Code* values = values_of(found->sheet) + (part.begin - found->first) * kWidth + offset;
            const float *weights = scores(query, part.begin), *end = scores(query, part.end);
            const uintptr_t ahead = uintptr_t(upcoming_[found - sheets_]) - uintptr_t(values_of(found->sheet));
            for (; weights < end; ++weights, values += kWidth) {
                UNROLL
                for (int s = 0; s < Squares; ++s) {
                    prefetch(uintptr_t(values + s * kSquare) + ahead);
                    add_value(sums[s], Sheet::load_values(values + s * kSquare), weights);
                }
            }
        }
    }

    template <int Queries>
    static INLINE void add_value(Floats (&sums)[Queries], Floats value, const float* weights) {
        UNROLL
        for (int q = 0; q < Queries; ++q) sums[q] = fma(value, weights[q * kScoreStride], sums[q]);
    }

    // Adds the weighted values of `range` to the outputs of `Queries` queries, starting with `query`.
    template <int Queries>
    OUTLINE void weigh(int query, Range range, float* summaries) {
        if (range.empty()) return;
        const int stride = Summary::floats(value_size_);
        in_bundles<Queries>(value_size_ / kWidth, [&]<int Squares>(int first) INLINE_LAMBDA {
            float* const out = Summary{summaries + query * stride}.output() + first * kWidth;
            Floats sums[Squares][Queries];
            UNROLL
            for (int s = 0; s < Squares; ++s) {
                UNROLL
                for (int q = 0; q < Queries; ++q) sums[s][q] = load(out + q * stride + s * kWidth);
            }
            if (!Sheet::kOwnValues || unpacked_values_)
                add_unpacked_values(sums, query, range, first * kWidth);
            else
                add_stored_values(sums, query, range, first * kSquare);
            UNROLL
            for (int s = 0; s < Squares; ++s) {
                UNROLL
                for (int q = 0; q < Queries; ++q) store(out + q * stride + s * kWidth, sums[s][q]);
            }
        });
    }

    alignas(64) float scores_[(kTileQueries + 1) * kScoreStride];  // the last row has the values' steps
    Found sheets_[kSegment];
    const Sheet* upcoming_[kSegment];  // keys that are prefetched while each sheet's values are summed
    int32_t* unpacked_keys_ = nullptr;
    float* unpacked_values_ = nullptr;
    int count_ = 0;
    const Range range_;
    const int size_, value_size_;
    const float softcap_;
};

}  // namespace
