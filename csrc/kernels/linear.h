// Products of packed weights with rows of activations.
#pragma once

#include "tile.h"

namespace {

template <class Block>
struct Matrix {
    const Block* data;
    int64_t rows, columns;

    int panels() const { return divide_up(int(rows), kWidth); }
    int blocks() const { return divide_up(int(columns), Block::kColumns * Block::kGroups); }
    int groups() const { return blocks() * Block::kGroups; }
    const Block* panel(int64_t index) const { return data + index * blocks(); }
};

// Multiplies tokens with one matrix, or each with one of a stack of matrices. Fill the slots, `add` them, and `run`.
template <class Block>
class Product {
    using Coding = typename Block::Coding;
    static constexpr int kTokens = Block::kTokens, kStreamedTokens = Block::kStreamedTokens, kPanels = Block::kPanels;
    static constexpr int kGroupBytes = sizeof(Block) / Block::kGroups;
    // Enough tokens to repay unpacking a panel, and few enough to stay in the second-level cache.
    static constexpr int kSpanTokens = round_up(128, kTokens);
    static constexpr int kMostStreamed = kStreamedTokens * (Block::kRare ? 1 : kStreaming.tiles);
    // The panels in each stream of a task: enough that streaming never needs more tasks than unpacking.
    static constexpr int kStreamLength = divide_up(kPanels, kStreams);

    // Consecutive slots that go through the registers together. Their activations are interleaved, group by group.
    struct Tile {
        int first_slot, tokens;
    };

    // Consecutive tiles that use the same matrix.
    struct Span {
        const Block* weights;
        const Tile *begin, *end;
        bool streamed;
    };

  public:
    Product(Pool& pool, const Matrix<Block>& shape, const float* bias, int tokens)
        : pool_(pool), shape_(shape), bias_(bias) {
        Carver carver;
        const size_t x = carver.add<Activations<Coding>>(size_t(tokens) * shape.groups());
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
    void add(const Block* weights, int first, int end) {
        for (; first < end; first += kSpanTokens) add_span(weights, first, least(end, first + kSpanTokens));
    }

    void run() const {
        for_each_row(pool_, tile_count_, shape_.columns * kTokens, [&](int tile) { prepare(tiles_[tile]); });
        const int shares = divide_up(shape_.panels(), all_streamed_ ? kStreams * kStreamLength : kPanels);
        char* const* scratch = relume::thread_scratch(pool_, sizeof(Unpacked<Coding>) * shape_.groups() * kPanels);
        parallel(pool_, span_count_ * shares, [&](int task, int thread) {
            const Span& span = spans_[task / shares];
            if (span.streamed)
                stream(span, task % shares * kStreamLength);
            else
                unpack_and_reuse(span, task % shares * kPanels, reinterpret_cast<Unpacked<Coding>*>(scratch[thread]));
        });
    }

  private:
    void add_span(const Block* weights, int first, int end) {
        const bool streamed = end - first <= kMostStreamed;
        const int size = streamed ? kStreamedTokens : kTokens;
        const Tile* const begin = tiles_ + tile_count_;
        for (int slot = first; slot < end; slot += size) tiles_[tile_count_++] = {slot, least(size, end - slot)};
        spans_[span_count_++] = {weights, begin, tiles_ + tile_count_, streamed};
        all_streamed_ &= streamed;
    }

    Activations<Coding>* inputs(const Tile& tile) const { return x_ + size_t(tile.first_slot) * shape_.groups(); }
    TileOutput outputs(const Tile& tile) const { return {slots_ + tile.first_slot, bias_, int(shape_.rows)}; }

    void prepare(Tile tile) const {
        const int columns = int(shape_.columns);
        for (int token = 0; token < tile.tokens; ++token) {
            const float* const input = slots_[tile.first_slot + token].input;
            Activations<Coding>* x = inputs(tile) + token;
            for (int column = 0; column < columns; column += Block::kColumns, x += tile.tokens)
                x->fill(input + column, columns - column);
        }
    }

    // A panel past the last has the last one's weights, and its results are dropped.
    const Block* panel_of(const Span& span, int index) const {
        return span.weights + size_t(least(index, shape_.panels() - 1)) * shape_.blocks();
    }

    // Few tokens are bound by memory: each byte is read from it once, and unpacked in registers. The streams lie far
    // apart, and the next task's follow on from them.
    void stream(const Span& span, int first) const {
        const int gap = divide_up(shape_.panels(), kStreams);
        for (int index = first; index < least(first + kStreamLength, gap); ++index) {
            Panel<Block> panels[kStreams];
            for (int p = 0; p < kStreams; ++p)
                panels[p] = {panel_of(span, index + p * gap), (index + p * gap) * kWidth};
            for (const Tile* tile = span.begin; tile < span.end; ++tile) {
                with_constant<kStreamedTokens>(tile->tokens, [&]<int Tokens>() {
                    multiply_streams<Tokens>(panels, shape_.blocks(), inputs(*tile), outputs(*tile));
                });
            }
        }
    }

    // Many tokens are bound by arithmetic. The next panels' weights arrive while they run.
    void unpack_and_reuse(const Span& span, int first, Unpacked<Coding>* unpacked) const {
        const int blocks = shape_.blocks(), groups = shape_.groups();
        const size_t step = least(64 * Coding::kLinesAhead, divide_up(kGroupBytes, int(span.end - span.begin)));
        Panel<Unpacked<Coding>> panels[kPanels];
        Unpacked<Coding>* next = unpacked;
        for (int p = 0; p < kPanels; ++p) {
            panels[p] = {next, (first + p) * kWidth, uintptr_t(panel_of(span, first + kPanels + p))};
            const Block* weights = panel_of(span, first + p);
            for (const Block* block = weights; block < weights + blocks; ++block) {
                for_groups<Block, true>([&](int group) INLINE_LAMBDA { next++->fill(*block, group); });
            }
        }
        for (const Tile* tile = span.begin; tile < span.end; ++tile) {
            with_constant<kTokens>(tile->tokens, [&]<int Tokens>() {
                multiply_tile<Tokens>(panels, groups, inputs(*tile), outputs(*tile), step);
            });
            for (auto& panel : panels) panel.upcoming += step * groups;
        }
    }

    Pool& pool_;
    const Matrix<Block> shape_;
    const float* const bias_;
    Activations<Coding>* x_;
    Slot* slots_;
    Tile* tiles_;
    Span* spans_;
    int tile_count_ = 0, span_count_ = 0;
    bool all_streamed_ = true;
};

template <class Block>
struct Linear {
    Rows out, x;
    Matrix<Block> weights;
    const float* bias;

    void run(Pool& pool) const {
        const int rows = x.count();
        Product<Block> product(pool, weights, bias, rows);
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

    void run(Pool& pool) const {
        const int rows = x.count(), used = int(choices.width);
        const int64_t inputs = x.width == first_expert.columns ? 0 : first_expert.columns;
        Product<Block> product(pool, first_expert, nullptr, rows * used);

        // A counting sort by expert. `next` holds each one's count at first, and then its next free slot.
        int* const next = reinterpret_cast<int*>(relume::thread_scratch(pool, experts * sizeof(int))[0]);
        __builtin_memset(next, 0, experts * sizeof(int));
        for (int row = 0; row < rows; ++row)
            for (int rank = 0; rank < used; ++rank) ++next[choices[row][rank]];
        for (int expert = 0, first = 0; expert < experts; ++expert) {
            const int end = first + next[expert];
            product.add(first_expert.panel(int64_t(expert) * first_expert.panels()), first, end);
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

// Copies out the rows that `ids` names. The matrix may be one part of a table, starting at `first_id`.
template <class Block>
struct Embed {
    Rows out;
    Indices ids;
    Matrix<Block> table;
    int64_t first_id;

    void run(Pool& pool) const {
        for_each_row(pool, ids.count(), table.columns, [&](int row) {
            const int64_t id = *ids[row] - first_id;
            if (id < 0 || id >= table.rows) return;
            const Block* panel = table.panel(id / kWidth);
            Unpacked<typename Block::Coding> group;
            for (int index = 0; index < table.groups(); ++index) {
                group.fill(panel[index / Block::kGroups], index % Block::kGroups);
                const int first = index * Block::kColumns;
                for (int column = 0; column < least(Block::kColumns, int(table.columns) - first); ++column)
                    out[row][first + column] = weight(group, column, int(id % kWidth));
            }
        });
    }

    static INLINE float weight(const Unpacked<typename Block::Coding>& group, int column, int lane) {
        if constexpr (Block::kFloat) {
            return group.values[column][lane];
        } else {
            const int code = int8_t(group.lines[column / 4][lane] >> column % 4 * 8) - Block::kZero;
            return group.factors[0][lane] * float(code) + (Block::kMinimum ? group.factors[Block::kMinimum][lane] : 0);
        }
    }
};

}  // namespace
