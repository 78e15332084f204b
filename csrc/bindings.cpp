// The Python module: lists of kernel calls, their replay, and the quantiser's search.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <span>
#include <stdexcept>

#include "block_fit.h"
#include "instruction_sets.h"
#include "pool.h"

namespace nb = nanobind;
using namespace relume;

namespace {

class Program {
  public:
    explicit Program(const std::string& instruction_set) {
        for (const auto& [name, table] : runnable_tables())
            if (name == instruction_set) table_ = table;
        if (!table_) throw std::invalid_argument("this CPU cannot run " + instruction_set);
    }

    void append(std::string_view name, const nb::bytes& arguments) {
        const Kernel* kernel = find(name);
        if (!kernel || kernel->argument_bytes != arguments.size())
            throw std::invalid_argument("no kernel " + std::string(name) + " takes these arguments");
        const size_t start = words_.size();
        words_.resize(start + arguments.size() / sizeof(uint64_t));
        std::memcpy(&words_[start], arguments.c_str(), arguments.size());
        calls_.push_back({kernel, start});
    }

    void replay(int threads) const {
        with_pool(threads, [&](Pool& pool) { run(pool); });
    }

    std::vector<std::pair<int, double>> rehearse(int threads) const {
        std::vector<std::pair<int, double>> rounds;
        for (const Round round : relume::rehearse(threads, [&](Pool& pool) { run(pool); }))
            rounds.emplace_back(round.tasks, round.seconds);
        return rounds;
    }

    std::vector<double> profile(int threads) const {
        std::vector<double> seconds;
        with_pool(threads, [&](Pool& pool) {
            for (const Call& call : calls_) {
                const auto start = std::chrono::steady_clock::now();
                call.kernel->run(&words_[call.arguments], pool);
                seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
            }
        });
        return seconds;
    }

  private:
    const Kernel* find(std::string_view name) const {
        for (const KernelTable* table = table_; table; table = table->rest)
            for (const Kernel& kernel : std::span(table->kernels, table->count))
                if (name == kernel.name) return &kernel;
        return nullptr;
    }

    void run(Pool& pool) const {
        for (const Call& call : calls_) call.kernel->run(&words_[call.arguments], pool);
    }

    struct Call {
        const Kernel* kernel;
        size_t arguments;
    };
    const KernelTable* table_ = nullptr;
    std::vector<Call> calls_;
    std::vector<uint64_t> words_;
};

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

void fit_blocks(std::array<int, 5> fields, Array<const float> values, Array<float> units, Array<int8_t> scales,
                Array<uint8_t> codes) {
    const block_fit::Format format{fields[0], fields[1], fields[2], fields[3], fields[4]};
    const size_t count = units.size() / 2;
    if (format.groups < 1 || format.groups > block_fit::kMostGroups || format.group_size < 1 ||
        format.group_size > block_fit::kLargestGroup || values.size() != count * format.block_size() ||
        scales.size() != count * 2 * format.groups || codes.size() != values.size())
        throw std::invalid_argument("the arrays do not fit the format");
    nb::gil_scoped_release released;
    block_fit::fit(format, values.data(), count, {units.data(), scales.data(), codes.data()});
}

}  // namespace

NB_MODULE(_native, module) {
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const auto& [name, table] : runnable_tables()) names.push_back(name);
        return names;
    });
    module.def("cpu_model", cpu_model);
    module.def("fit_blocks", fit_blocks);
    module.attr("MAX_THREADS") = kMostThreads;
    nb::class_<Program>(module, "Program")
        .def(nb::init<const std::string&>())
        .def("append", &Program::append)
        .def("replay", &Program::replay, nb::call_guard<nb::gil_scoped_release>())
        .def("rehearse", &Program::rehearse, nb::call_guard<nb::gil_scoped_release>())
        .def("profile", &Program::profile, nb::call_guard<nb::gil_scoped_release>());
    nb::set_leak_warnings(false);  // a pipeline may outlive the interpreter's clean-up
}
