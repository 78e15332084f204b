// A lane is a block, so the code reads as if for one. It is built once, for no particular instruction set, and
// contracts nothing: every CPU finds the same blocks.
#include "block_fit.h"

#include <algorithm>
#include <initializer_list>

namespace relume::block_fit {
namespace {

// Smaller values count as 0. No F16 unit reaches them, and their squares would depend on whether denormals are flushed.
constexpr float kFaintest = 0x1p-30f;
// How many steps a grid's end may lie inside the values' range. More tries cost time, and gain under 1% of the error.
constexpr float kInsets[] = {-0.45f, -0.1f, 0.25f, 0.6f};

constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

Floats all(float x) { return x - Floats{}; }
Floats larger(Floats a, Floats b) { return a > b ? a : b; }
Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
Floats ratio(Floats a, Floats b) { return magnitude(b) > 1e-20f ? a / b : all(0); }
Floats nearest(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }  // the sum has no bits for a fraction
Floats nearest_within(Floats x, Floats low, Floats high) { return nearest(smaller(larger(x, low), high)); }

// The next F16 away from zero, so that a unit is never too small for its block, however faint that is.
Floats up_to_f16(Floats x) {
    const Floats size = magnitude(x), normal = Floats((Ints(size) + 0x1FFF) & ~0x1FFF);
    const Floats rounded = size < 0x1p-14f ? nearest(size * 0x1p24f + 0.5f) * 0x1p-24f : smaller(normal, all(65504));
    return x < all(0) ? -rounded : rounded;
}

// The levels `step * code - minimum`.
struct Grid {
    Floats step, minimum;
};

// The best of the grids that it is offered, or the first of equals.
struct Best {
    Grid grid{};
    Floats error = all(__builtin_inff());

    void offer(Grid other, Floats other_error) {
        const Ints better = other_error < error;
        grid = {better ? other.step : grid.step, better ? other.minimum : grid.minimum};
        error = better ? other_error : error;
    }
};

// Values that share a grid.
class Group {
  public:
    void load(const Format& format, const float* const (&blocks)[kLanes], int first) {
        size_ = format.group_size, lowest_ = all(format.lowest_code), highest_ = all(format.highest_code);
        low_ = total_ = all(0);  // a minimum cannot be negative, so no grid starts above 0
        high_ = all(-__builtin_inff());
        for (int i = 0; i < size_; ++i) {
            Floats value{};
            for (int lane = 0; lane < kLanes; ++lane) value[lane] = blocks[lane][first + i];
            values_[i] = value = magnitude(value) < kFaintest ? all(0) : value;
            low_ = smaller(low_, value), high_ = larger(high_, value), total_ += value;
        }
    }

    // Tries grids whose ends lie a little inside or outside the values' own.
    Grid search_with_minimum() const {
        Best best;
        for (const float below : kInsets)
            for (const float above : kInsets) {
                const Floats step = (high_ - low_) / (highest_ + below + above);
                refit<true>({step, -low_ - below * step}, best);
            }
        refit<true>(best.grid, best);
        return best.grid;
    }

    // Tries grids that put the largest value at 80% to 104% of the lowest code, which has no positive twin.
    Grid search_around_zero() const {
        const Floats peak = high_ > -low_ ? high_ : low_;
        Best best;
        for (int i = 0; i < 12; ++i) refit<false>({peak / (lowest_ * (0.8f + 0.022f * i)), all(0)}, best);
        return best.grid;
    }

    Floats error(Grid grid) const {
        const Floats inverse = ratio(all(1), grid.step);
        Floats sum{};
        for (int i = 0; i < size_; ++i) {
            const Floats value = values_[i] + grid.minimum;
            const Floats miss = nearest_within(value * inverse, lowest_, highest_) * grid.step - value;
            sum += miss * miss;
        }
        return sum;
    }

    void write_codes(Grid grid, uint8_t* const (&codes)[kLanes], int first) const {
        const Floats inverse = ratio(all(1), grid.step);
        for (int i = 0; i < size_; ++i) {
            const Floats code = nearest_within((values_[i] + grid.minimum) * inverse, lowest_, highest_);
            const Ints whole = __builtin_convertvector(code - lowest_, Ints);
            for (int lane = 0; lane < kLanes; ++lane) codes[lane][first + i] = uint8_t(whole[lane]);
        }
    }

  private:
    // Rounds the values to `start`, and offers the grid that fits those codes by least squares.
    template <bool WithMinimum>
    void refit(Grid start, Best& best) const {
        const Floats inverse = ratio(all(1), start.step);
        Floats codes{}, squares{}, products{};
        for (int i = 0; i < size_; ++i) {
            const Floats value = WithMinimum ? values_[i] + start.minimum : values_[i];
            const Floats code = nearest_within(value * inverse, lowest_, highest_);
            codes += code, squares += code * code, products += code * values_[i];
        }
        const Floats count = all(size_);
        Floats minimum{};
        if constexpr (WithMinimum) {
            const Floats spread = count * squares - codes * codes;  // 0 if all codes are the same
            const Floats slope = spread > all(0) ? ratio(count * products - codes * total_, spread) : start.step;
            minimum = larger((slope * codes - total_) / count, all(0));
        }
        const Floats aim = products + minimum * codes, step = ratio(aim, squares);
        // The squared error, less the values' own squares, which are the same for every grid.
        best.offer({step, minimum}, minimum * (minimum * count + 2 * total_) - step * aim);
    }

    int size_;
    Floats values_[kLargestGroup];
    Floats lowest_, highest_, low_, high_, total_;
};

// The whole numbers of `units` that serve a group best, from among those next to its ideal grid.
Grid in_units(const Format& format, const Group& group, Grid ideal, Grid units) {
    const Floats highest = all(format.highest_scale), lowest = format.has_minima() ? all(0) : -highest - 1;
    Best best;
    for (const float side : {-0.5f, 0.5f}) {
        const Floats scale = nearest_within(ratio(ideal.step, units.step) + side, lowest, highest);
        const Floats step = scale * units.step;
        if (!format.has_minima()) {
            best.offer({scale, all(0)}, group.error({step, all(0)}));
            continue;
        }
        // The grid's middle stays where it was.
        const Floats wanted = ratio(ideal.minimum + (step - ideal.step) * (0.5f * format.highest_code), units.minimum);
        for (const float other_side : {-0.5f, 0.5f}) {
            const Floats minimum = nearest_within(wanted + other_side, lowest, highest);
            best.offer({scale, minimum}, group.error({step, minimum * units.minimum}));
        }
    }
    return best.grid;
}

}  // namespace

void fit(const Format& format, const float* values, size_t count, Blocks out) {
    const size_t size = format.block_size();
    for (size_t first = 0; first < count; first += kLanes) {
        size_t blocks[kLanes];
        const float* own_values[kLanes];
        uint8_t* codes[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
            blocks[lane] = std::min(first + lane, count - 1);  // spare lanes repeat the last block
            const size_t start = blocks[lane] * size;
            own_values[lane] = values + start, codes[lane] = out.codes + start;
        }

        Group groups[kMostGroups];
        Grid ideals[kMostGroups], widest{};
        for (int g = 0; g < format.groups; ++g) {
            groups[g].load(format, own_values, g * format.group_size);
            ideals[g] = format.has_minima() ? groups[g].search_with_minimum() : groups[g].search_around_zero();
            widest.step = magnitude(ideals[g].step) > magnitude(widest.step) ? ideals[g].step : widest.step;
            widest.minimum = larger(ideals[g].minimum, widest.minimum);
        }

        const float most = format.highest_scale;
        const Grid units{up_to_f16(widest.step / most), up_to_f16(widest.minimum / most)};
        for (int g = 0; g < format.groups; ++g) {
            const Grid whole =
                format.groups == 1 ? Grid{all(1), all(0)} : in_units(format, groups[g], ideals[g], units);
            groups[g].write_codes({whole.step * units.step, whole.minimum * units.minimum}, codes,
                                  g * format.group_size);
            for (int lane = 0; lane < kLanes; ++lane) {
                int8_t* scales = out.scales + 2 * format.groups * blocks[lane];
                scales[g] = int8_t(whole.step[lane]), scales[format.groups + g] = int8_t(whole.minimum[lane]);
            }
        }
        for (int lane = 0; lane < kLanes; ++lane)
            out.units[2 * blocks[lane]] = units.step[lane], out.units[2 * blocks[lane] + 1] = units.minimum[lane];
    }
}

}  // namespace relume::block_fit
