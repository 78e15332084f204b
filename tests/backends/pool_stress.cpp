// Drives the thread pool for ThreadSanitizer, which `.ci/kernels threads` builds it with.
// Tasks use plain memory, as kernels do, so whatever the pool fails to order is reported as a race.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "../../csrc/pool.h"

namespace {

using relume::Pool;

constexpr auto kUntilWorkersSleep = std::chrono::milliseconds(5);

std::atomic<long> tasks_on_workers = 0;

void require(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "pool_stress: %s\n", what);
    std::abort();
}

template <class Body>
void parallel(Pool& pool, int tasks, const Body& body) {
    const auto call = [](const void* closure, int task, int thread) {
        (*static_cast<const Body*>(closure))(task, thread);
    };
    relume::run_tasks(pool, tasks, call, &body);
}

// Like a kernel in two stages: the second reads what other tasks of the first wrote. Its scratch changes size.
void kernel(Pool& pool, int tasks) {
    const int threads = relume::thread_count(pool);
    int* const shared = reinterpret_cast<int*>(relume::shared_scratch(pool, tasks * sizeof(int)));
    char* const* own = relume::thread_scratch(pool, (tasks + 1) * 100);
    const auto count_of = [&](int thread) -> int& { return *reinterpret_cast<int*>(own[thread]); };
    for (int thread = 0; thread < threads; ++thread) count_of(thread) = 0;

    parallel(pool, tasks, [&](int task, int thread) {
        require(thread < threads, "a worker that was left out ran a task");
        shared[task] = task + 1;
        ++count_of(thread);
        if (task % 16 == 1) std::this_thread::yield();  // lets others steal, also on one core
    });
    std::vector<int> results(tasks);
    parallel(pool, tasks, [&](int task, int) { results[task] += shared[tasks - 1 - task]; });

    int count = 0;
    for (int thread = 0; thread < threads; ++thread) count += count_of(thread);
    require(count == tasks, "a task did not run exactly once");
    for (int task = 0; task < tasks; ++task) require(results[task] == tasks - task, "a result is wrong");
    tasks_on_workers.fetch_add(count - count_of(0), std::memory_order_relaxed);
}

void replay(int threads, std::mt19937& random) {
    relume::with_pool(threads, [&](Pool& pool) {
        for (int call = 0; call < 4; ++call) kernel(pool, int(random() % 70));
    });
}

// Runs `caller(random)` on several threads at once, and checks that workers took part.
template <class Caller>
void scenario(const char* name, int callers, Caller caller) {
    tasks_on_workers = 0;
    std::vector<std::thread> threads;
    for (int seed = 0; seed < callers; ++seed) {
        threads.emplace_back([=] {
            std::mt19937 random(seed);
            caller(random);
        });
    }
    for (auto& thread : threads) thread.join();
    require(tasks_on_workers > 0, "no worker ran a task");
    std::printf("%s: workers ran %ld tasks\n", name, tasks_on_workers.load());
}

}  // namespace

int main() {
    scenario("several callers", 3, [](std::mt19937& random) {
        for (int round = 0; round < 100; ++round) replay(4, random);
    });
    scenario("resizing", 3, [](std::mt19937& random) {
        for (int round = 0; round < 60; ++round) replay(int(1 + random() % 5), random);
    });
    // Some pauses end just as workers go to sleep. Every tenth round resizes the pool while they do.
    scenario("sleeping and waking", 1, [](std::mt19937& random) {
        for (int round = 0; round < 100; ++round) {
            replay(3 + round / 10 % 2, random);
            std::this_thread::sleep_for(round % 2 ? kUntilWorkersSleep
                                                  : std::chrono::microseconds(800 + random() % 400));
        }
    });
}
