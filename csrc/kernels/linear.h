// Products of packed weights with rows of activations.
#pragma once

#include "tile.h"

namespace {

// Packed panels. decoded.h has another kind, whose blocks are not multiplied as they are stored.
template <class Block>
struct Matrix {
    using Stored = Block;
    static constexpr bool kAsStored = true;  // only then do several streams and unrolled groups pay

    const Block* data;
    int64_t rows, columns;

    int panels() const { return divide_up(int(rows), kWidth); }
    int blocks() const { return divide_up(int(columns), Block::kColumns * Block::kGroups); }
    int group_bytes() const { return sizeof(Block) / Block::kGroups; }
    const Block* panel(const Block* first, int64_t index) const { return first + index * blocks(); }
    INLINE const Block& block(const Block* panel, int index) const { return panel[index]; }

    template <int Tokens>
    INLINE void multiply(const Block* panel, int first_row, const Activations<typename Block::Coding>* x,
                         const TileOutput& out, const Tuning& tuning) const {
        multiply_packed<Tokens>(Panel<Block>{panel, first_row}, blocks(), x, out, tuning);
    }
};

// Multiplies tokens with one matrix, or each with one of a stack of matrices. Fill the slots, `add` them, and `run`.
template <class Block>
class Product {
    using Coding = typename Block::Coding;
    using Stored = typename Matrix<Block>::Stored;
    static constexpr int kTokens = Block::kTokens, kStreamedTokens = Block::kStreamedTokens, kPanels = Block::kPanels;
    static constexpr int kBlockGroups = Block::kGroups + Block::kMinimaApart;
    // Preparing a piece of activations should be worth a task, and there should be enough pieces for many threads.
    static constexpr int kPieceValues = 16384;

    // Consecutive slots that go through the registers together. Their activations are interleaved, group by group.
    struct Tile {
        int first_slot, tokens;
    };

    // Consecutive tiles that use the same matrix.
    struct Span {
        const Stored* weights;
        const Tile *begin, *end;
        bool streamed;
    };

  public:
    Product(Pool& pool, const Matrix<Block>& shape, const float* bias, const Tuning& tuning, int tokens)
        : pool_(pool), shape_(shape), bias_(bias), tuning_(tuning) {
        // A small matrix has too few panels for many threads, unless tasks are smaller than is best for one.
        const int enough = 3 * relume::thread_count(pool);
        tuning_.streams = most(1, least(int(tuning.streams), shape.panels() / enough));
        while (tuning_.span_tokens >= 64 &&
               divide_up(tokens, int(tuning_.span_tokens)) * divide_up(shape.panels(), kPanels) < enough)
            tuning_.span_tokens /= 2;

        Carver carver;
        const size_t x = carver.add<Activations<Coding>>(size_t(tokens) * groups());
        const size_t slots = carver.add<Slot>(tokens), tiles = carver.add<Tile>(tokens),
                     spans = carver.add<Span>(tokens);
        char* const scratch = relume::shared_scratch(pool, carver.bytes);
        x_ = reinterpret_cast<Activations<Coding>*>(scratch + x);
        slots_ = reinterpret_cast<Slot*>(scratch + slots);
        tiles_ = reinterpret_cast<Tile*>(scratch + tiles);
        spans_ = reinterpret_cast<Span*>(scratch + spans);
    }

    Slot& slot(int index) { return slots_[index]; }

    // The slots from `first` up to `end` are to be multiplied with `weights`.
    void add(const Stored* weights, int first, int end) {
        cut_evenly(first, end, int(tuning_.span_tokens), [&](int from, int to) { add_span(weights, from, to); });
    }

    void run() {
        if (most_tokens_ > 1 || !Matrix<Block>::kAsStored) tuning_.streams = 1;
        prepare();
        char* const* scratch = relume::thread_scratch(pool_, sizeof(Unpacked<Coding>) * groups() * kPanels);
        const int shares = divide_up(shape_.panels(), all_streamed_ ? int(tuning_.streams) : kPanels);
        parallel(pool_, span_count_ * shares, [&](int task, int thread) {
            const Span& span = spans_[task / shares];
            const int share = task % shares;
            if constexpr (Matrix<Block>::kAsStored)
                if (tuning_.streams > 1) return stream_apart(span, share, shares);
            if (all_streamed_) return stream(span, share, 1);
            if (span.streamed) return stream(span, share * kPanels, kPanels);
            unpack_and_reuse(span, share * kPanels, reinterpret_cast<Unpacked<Coding>*>(scratch[thread]));
        });
    }

  private:
    // Calls `found(from, to)` for the fewest pieces of at most `limit`, whose sizes differ by one at most.
    template <class Found>
    static void cut_evenly(int first, int end, int limit, Found found) {
        for (int left = divide_up(end - first, limit); left > 0; --left) {
            const int next = first + divide_up(end - first, left);
            found(first, next);
            first = next;
        }
    }

    void add_span(const Stored* weights, int first, int end) {
        const bool streamed = end - first <= kStreamedTokens * (Block::kRare ? 1 : tuning_.streamed_tiles);
        const Tile* const begin = tiles_ + tile_count_;
        cut_evenly(first, end, streamed ? kStreamedTokens : least(kTokens, int(tuning_.tile_tokens)),
                   [&](int from, int to) { tiles_[tile_count_++] = {from, to - from}; });
        spans_[span_count_++] = {weights, begin, tiles_ + tile_count_, streamed};
        all_streamed_ &= streamed;
        most_tokens_ = most(most_tokens_, end - first);
        tokens_ += end - first;
    }

    int groups() const { return shape_.blocks() * kBlockGroups; }
    Activations<Coding>* inputs(const Tile& tile) const { return x_ + size_t(tile.first_slot) * groups(); }
    TileOutput outputs(const Tile& tile) const { return {slots_ + tile.first_slot, bias_, int(shape_.rows)}; }

    // A task takes several small tiles, or some columns of a large one.
    void prepare() const {
        if (!tile_count_) return;
        const int blocks = shape_.blocks(), values = divide_up(tokens_, tile_count_) * int(shape_.columns);
        const int cuts = divide_up(values, kPieceValues), piece = divide_up(blocks, cuts);
        for_each_row(pool_, tile_count_ * cuts, values / cuts, [&](int task) {
            const int first = task % cuts * piece;
            prepare(tiles_[task / cuts], {first, least(blocks, first + piece)});
        });
    }

    void prepare(Tile tile, Range blocks) const {
        for (int token = 0; token < tile.tokens; ++token) {
            const float* const input = slots_[tile.first_slot + token].input;
            Activations<Coding>* x = inputs(tile) + blocks.begin * kBlockGroups * tile.tokens + token;
            for (int block = blocks.begin; block < blocks.end; ++block, x += kBlockGroups * tile.tokens) {
                ROLLED
                for (int group = 0; group < Block::kGroups; ++group) {
                    const int column = (block * Block::kGroups + group) * Block::kColumns;
                    x[group * tile.tokens].fill(input + column, int(shape_.columns) - column);
                }
                if constexpr (Block::kMinimaApart) x[Block::kGroups * tile.tokens].fill_sums(x, tile.tokens);
            }
        }
    }

    // A panel past the last has the last one's weights, and its results are dropped.
    const Stored* panel_of(const Span& span, int index) const {
        return shape_.panel(span.weights, least(index, shape_.panels() - 1));
    }

    // Few tokens are bound by memory: each byte is read from it once, and unpacked in registers.
    void stream(const Span& span, int first, int count) const {
        for (int index = first; index < least(first + count, shape_.panels()); ++index) {
            const Stored* const panel = panel_of(span, index);
            for (const Tile* tile = span.begin; tile < span.end; ++tile) {
                with_constant<kStreamedTokens>(tile->tokens, [&]<int Tokens>() {
                    shape_.template multiply<Tokens>(panel, index * kWidth, inputs(*tile), outputs(*tile), tuning_);
                });
            }
        }
    }

    // For one token. The streams lie `gap` panels apart, so that the next task's follow on from them.
    void stream_apart(const Span& span, int first, int gap) const {
        Panel<Block> panels[kMostStreams];
        for (int p = 0; p < tuning_.streams; ++p)
            panels[p] = {panel_of(span, first + p * gap), (first + p * gap) * kWidth};
        multiply_streams(panels, shape_.blocks(), inputs(*span.begin), outputs(*span.begin), tuning_);
    }

    // Many tokens are bound by arithmetic. The next panels' weights arrive while they run.
    void unpack_and_reuse(const Span& span, int first, Unpacked<Coding>* unpacked) const {
        const int blocks = shape_.blocks();
        const size_t step =
            least(64 * Coding::kLinesAhead, divide_up(shape_.group_bytes(), int(span.end - span.begin)));
        Panel<Unpacked<Coding>> panels[kPanels];
        Unpacked<Coding>* next = unpacked;
        for (int p = 0; p < kPanels; ++p) {
            panels[p] = {next, (first + p) * kWidth, uintptr_t(panel_of(span, first + kPanels + p))};
            const Stored* const weights = panel_of(span, first + p);
            for (int index = 0; index < blocks; ++index) {
                const Block& block = shape_.block(weights, index);
                for_groups<Block, Matrix<Block>::kAsStored>([&](int group)
                                                                INLINE_LAMBDA { next++->fill(block, group); });
                if constexpr (Block::kMinimaApart) next++->fill_minima(block);
            }
        }
        for (const Tile* tile = span.begin; tile < span.end; ++tile) {
            with_constant<kTokens>(tile->tokens, [&]<int Tokens>() {
#if defined(RELUME_DOT_FROM_MEMORY)
                if constexpr (!Block::kFloat)
                    if (!tuning_.share_loads)
                        return multiply_tile<Tokens, false>(panels, groups(), inputs(*tile), outputs(*tile), step);
#endif
                multiply_tile<Tokens, true>(panels, groups(), inputs(*tile), outputs(*tile), step);
            });
            for (auto& panel : panels) panel.upcoming += step * blocks * Block::kGroups;
        }
    }

    Pool& pool_;
    const Matrix<Block> shape_;
    const float* const bias_;
    Tuning tuning_;
    Activations<Coding>* x_;
    Slot* slots_;
    Tile* tiles_;
    Span* spans_;
    int tile_count_ = 0, span_count_ = 0, tokens_ = 0, most_tokens_ = 0;
    bool all_streamed_ = true;
};

template <class Block>
struct Linear {
    Rows out, x;
    Matrix<Block> weights;
    const float* bias;
    Tuning tuning;

    void run(Pool& pool) const {
        const int rows = x.count();
        Product<Block> product(pool, weights, bias, tuning, rows);
        for (int row = 0; row < rows; ++row) product.slot(row) = {x[row], out[row]};
        product.add(weights.data, 0, rows);
        product.run();
    }
};

// For each row and each expert chosen for it, a product with that expert's matrix. The results lie side by side.
template <class Block>
struct RoutedLinear {
    Rows out, x;  // `x` has one input a row, or one a choice, side by side
    Matrix<Block> first_expert;
    int64_t experts;
    Indices choices;
    Tuning tuning;

    void run(Pool& pool) const {
        const int rows = x.count(), used = int(choices.width);
        const int64_t inputs = x.width == first_expert.columns ? 0 : first_expert.columns;
        Product<Block> product(pool, first_expert, nullptr, tuning, rows * used);

        // A counting sort by expert. `next` holds each one's count at first, and then its next free slot.
        int* const next = reinterpret_cast<int*>(relume::thread_scratch(pool, experts * sizeof(int))[0]);
        __builtin_memset(next, 0, experts * sizeof(int));
        for (int row = 0; row < rows; ++row)
            for (int rank = 0; rank < used; ++rank) ++next[choices[row][rank]];
        for (int expert = 0, first = 0; expert < experts; ++expert) {
            const int end = first + next[expert];
            product.add(first_expert.panel(first_expert.data, int64_t(expert) * first_expert.panels()), first, end);
            next[expert] = first;
            first = end;
        }
        for (int row = 0; row < rows; ++row)
            for (int rank = 0; rank < used; ++rank)
                product.slot(next[choices[row][rank]]++) = {x[row] + rank * inputs,
                                                            out[row] + rank * first_expert.rows};
        product.run();
    }
};

}  // namespace
