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

// Multiplies tokens with one matrix, or each with one of a stack of matrices.
template <class Block>
class Product {
    using Coding = typename Block::Coding;
    static constexpr int kTokens = Block::kTokens, kPanels = Block::kPanels;
    static constexpr int kGroupBytes = sizeof(Block) / Block::kGroups;
    static constexpr int kPrefetchDistance = most(800, sizeof(Block) + 256);
    // Enough tokens to repay unpacking a panel, and few enough to stay in the second-level cache.
    static constexpr int kSpanTokens = round_up(128, kTokens);

    // Consecutive slots that use the same matrix.
    struct Span {
        const Block* weights;
        int first_slot, tokens;
    };

  public:
    Product(Pool& pool, const Matrix<Block>& shape, const float* bias, int tokens, int matrices)
        : pool_(pool), shape_(shape), bias_(bias) {
        const int slots = tokens + matrices * kTokens;  // each matrix starts a new tile
        Carver carver;
        const size_t x = carver.add<Activations<Coding>>(size_t(round_up(slots, kTokens)) * shape.groups());
        const size_t places = carver.add<Slot>(slots), spans = carver.add<Span>(matrices + tokens / kSpanTokens);
        char* const scratch = relume::shared_scratch(pool, carver.bytes);
        x_ = reinterpret_cast<Activations<Coding>*>(scratch + x);
        slots_ = reinterpret_cast<Slot*>(scratch + places);
        spans_ = reinterpret_cast<Span*>(scratch + spans);
    }

    // All tokens of one matrix are added before those of the next.
    void add(const Block* weights, Slot slot) {
        Span* last = spans_ + span_count_ - (span_count_ > 0);
        if (!span_count_ || last->weights != weights || last->tokens == kSpanTokens) {
            while (slot_count_ % kTokens) slots_[slot_count_++] = {};
            last = spans_ + span_count_++;
            *last = {weights, slot_count_, 0};
        }
        longest_ = most(longest_, ++last->tokens);
        slots_[slot_count_++] = slot;
    }

    void run() const {
        const int groups = shape_.groups(),
                  shares = divide_up(shape_.panels(), longest_ > kTokens ? kPanels : kStreams);
        for_each_row(pool_, divide_up(slot_count_, kTokens), shape_.columns * kTokens, [&](int tile) {
            for (int slot = tile * kTokens; slot < least(slot_count_, (tile + 1) * kTokens); ++slot) prepare(slot);
        });
        char* const* scratch = relume::thread_scratch(pool_, sizeof(Unpacked<Coding>) * groups * kPanels);
        parallel(pool_, span_count_ * shares, [&](int task, int thread) {
            const Span& span = spans_[task / shares];
            if (span.tokens <= kTokens)
                stream(span, task % shares);
            else
                unpack_and_reuse(span, task % shares * kPanels, reinterpret_cast<Unpacked<Coding>*>(scratch[thread]));
        });
    }

  private:
    Activations<Coding>* tile_of(int slot) const { return x_ + size_t(slot - slot % kTokens) * shape_.groups(); }

    void prepare(int slot) const {
        const float* const input = slots_[slot].input;
        if (!input) return;
        const int columns = int(shape_.columns);
        Activations<Coding>* x = tile_of(slot) + slot % kTokens;
        for (int column = 0; column < columns; column += Block::kColumns, x += kTokens)
            x->fill(input + column, columns - column);
    }

    // A panel past the last has the last one's weights, and its results are dropped.
    const Block* panel_of(const Span& span, int index) const {
        return span.weights + size_t(least(index, shape_.panels() - 1)) * shape_.blocks();
    }

    // Few tokens are bound by memory: each byte is read once and unpacked in registers. The panels lie far
    // apart, and the next share's follow on from them.
    void stream(const Span& span, int share) const {
        static_assert(kStreams >= kPanels, "there are tasks enough for streaming beside unpacking");
        const int shares = divide_up(shape_.panels(), kStreams);
        if (share >= shares) return;
        Panel<Block> panels[kStreams];
        for (int p = 0; p < kStreams; ++p) {
            const Block* blocks = panel_of(span, share + p * shares);
            panels[p] = {blocks, (share + p * shares) * kWidth, uintptr_t(blocks) + kPrefetchDistance};
        }
        const TileOutput out = {slots_ + span.first_slot, bias_, int(shape_.rows)};
        with_constant<kTokens>(span.tokens, [&]<int Tokens>() {
            multiply_streams<Tokens>(panels, shape_.blocks(), tile_of(span.first_slot), out);
        });
    }

    // Many tokens are bound by arithmetic. The next panels' weights arrive while they run.
    void unpack_and_reuse(const Span& span, int first, Unpacked<Coding>* unpacked) const {
        const int blocks = shape_.blocks(), groups = shape_.groups();
        const size_t step = least(64 * Coding::kLinesAhead, divide_up(kGroupBytes, divide_up(span.tokens, kTokens)));
        Panel<Unpacked<Coding>> panels[kPanels];
        Unpacked<Coding>* next = unpacked;
        for (int p = 0; p < kPanels; ++p) {
            panels[p] = {next, (first + p) * kWidth, uintptr_t(panel_of(span, first + kPanels + p))};
            const Block* weights = panel_of(span, first + p);
            for (const Block* block = weights; block < weights + blocks; ++block) {
                for_groups<Block, true>([&](int group) INLINE_LAMBDA { next++->fill(*block, group); });
            }
        }
        for (int slot = span.first_slot, end = slot + span.tokens; slot < end; slot += kTokens) {
            const TileOutput out = {slots_ + slot, bias_, int(shape_.rows)};
            with_constant<kTokens>(
                end - slot, [&]<int Tokens>() { multiply_tile<Tokens>(panels, groups, tile_of(slot), out, step); });
            for (auto& panel : panels) panel.upcoming += step * groups;
        }
    }

    Pool& pool_;
    const Matrix<Block> shape_;
    const float* const bias_;
    Activations<Coding>* x_;
    Slot* slots_;
    Span* spans_;
    int slot_count_ = 0, span_count_ = 0, longest_ = 0;
};

template <class Block>
struct Linear {
    Rows out, x;
    Matrix<Block> weights;
    const float* bias;

    void run(Pool& pool) const {
        Product<Block> product(pool, weights, bias, x.count(), 1);
        for (int row = 0; row < x.count(); ++row) product.add(weights.data, {x[row], out[row]});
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
        Product<Block> product(pool, first_expert, nullptr, rows * used, int(experts));
        for (int64_t expert = 0; expert < experts; ++expert) {
            const Block* weights = first_expert.panel(expert * first_expert.panels());
            for (int row = 0; row < rows; ++row)
                for (int rank = 0; rank < used; ++rank)
                    if (choices[row][rank] == expert)
                        product.add(weights, {x[row] + rank * inputs, out[row] + rank * first_expert.rows});
        }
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
