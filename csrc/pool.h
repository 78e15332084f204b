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

class Pool {
  public:
    explicit Pool(int threads);
    ~Pool();

    int size() const { return static_cast<int>(shares_.size()); }
    void run(int tasks, Task task, const void* closure);

    Scratch shared, separate;
    std::vector<char*> separate_starts;

  private:
    // A thread takes the tasks of its own share first, so that it reads one stream of weights.
    // The end is in the high half and the next task in the low: one addition claims a task.
    struct alignas(128) Share {
        std::atomic<uint64_t> range{0};
    };

    void work(int thread);
    void serve(int thread);
    void stop();

    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    std::mutex sleep_mutex_;
    std::condition_variable wake_;

    alignas(128) std::atomic<uint64_t> round_{0};
    Task task_ = nullptr;
    const void* closure_ = nullptr;
    std::atomic<bool> stopping_{false};
    std::atomic<int> sleepers_{0};
    alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace relume
