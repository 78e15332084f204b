// The threads that run a kernel's tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernel_table.h"

namespace relume {

constexpr int kMostThreads = 1024;

// Calls `work` with a pool of `threads` threads, the caller among them, all in one floating-point mode.
void with_pool(int threads, const std::function<void(Pool&)>& work);

// A buffer that grows and forgets.
class Scratch {
  public:
    char* reserve(size_t bytes);

  private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
    size_t count_ = 0;
};

// One `run` of a pool.
struct Round {
    int tasks;
    double seconds;
};

// Calls `work` with a pool that has kernels cut their work for `threads` threads, but does it all on the caller's.
// The rounds then show how well it could be shared.
std::vector<Round> rehearse(int threads, const std::function<void(Pool&)>& work);

class Pool {
  public:
    explicit Pool(int most_threads) : shares_(most_threads) {}
    ~Pool();

    // Starts the workers that are missing. Those beyond `threads` stay, asleep.
    void resize(int threads);
    void pretend(int threads, std::vector<Round>* rounds) { size_ = threads, rounds_ = rounds; }

    int size() const { return size_; }
    void run(int tasks, Task task, const void* closure);

    Scratch shared, separate;
    std::vector<char*> separate_starts;

  private:
    // A thread takes the tasks of its own share first, so that it reads one stream of weights.
    // The end is in the high half and the next task in the low: one addition claims a task.
    struct alignas(128) Share {
        std::atomic<uint64_t> range{0};
        std::atomic<bool> owner_works{false};
    };

    void work(int thread, int threads);
    void serve(int thread);

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    std::mutex sleep_mutex_;
    std::condition_variable wake_, grown_;
    std::vector<Round>* rounds_ = nullptr;

    alignas(128) std::atomic<uint64_t> round_{0};
    std::atomic<int> size_{1};
    Task task_ = nullptr;
    const void* closure_ = nullptr;
    std::atomic<bool> stopping_{false};
    std::atomic<int> sleepers_{0};
    alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace relume
