#include "pool.h"

#include <pthread.h>

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace relume {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to cross Python's gap between two steps.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x9FC0;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;
uint64_t float_mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("isb"); }
#else
#error "Relume runs on x86-64 and 64-bit Arm"
#endif

struct FloatModeScope {
    const uint64_t callers = float_mode();
    FloatModeScope() { set_float_mode(kFlushDenormals); }
    ~FloatModeScope() { set_float_mode(callers); }
};

// Spins briefly. If that is not enough, offers the core: the awaited thread may be queued for it.
template <class Condition>
bool spin_until(Condition ready) {
    for (int spins = 0; spins < 512; ++spins) {
        if (ready()) return true;
        relax();
    }
    std::this_thread::yield();
    return false;
}

std::mutex process_mutex;
Pool* process_pool = nullptr;  // never freed at exit, when a replay may still run on another thread

void forget_pool_in_children() {
    pthread_atfork([] { process_mutex.lock(); }, [] { process_mutex.unlock(); },
                   [] {
                       process_pool = nullptr;  // its threads are not in the child
                       process_mutex.unlock();
                   });
}

}  // namespace

void with_pool(int threads, const std::function<void(Pool&)>& work) {
    const FloatModeScope mode;
    if (threads == 1) {
        thread_local Pool alone(1);
        return work(alone);
    }
    static std::once_flag registered;
    std::call_once(registered, forget_pool_in_children);
    const std::lock_guard lock(process_mutex);
    if (!process_pool) process_pool = new Pool(kMostThreads);
    process_pool->resize(threads);
    work(*process_pool);
}

std::vector<Round> rehearse(int threads, const std::function<void(Pool&)>& work) {
    const FloatModeScope mode;
    thread_local Pool alone(1);
    std::vector<Round> rounds;
    alone.pretend(threads, &rounds);
    work(alone);
    return rounds;
}

char* Scratch::reserve(size_t bytes) {
    if (const size_t count = bytes / sizeof(Line) + 1; count > count_) {
        lines_.reset(new Line[count]);
        count_ = count;
    }
    return reinterpret_cast<char*>(lines_.get());
}

Pool::~Pool() {
    {
        const std::lock_guard lock(sleep_mutex_);
        stopping_ = true;
        ++round_;
    }
    wake_.notify_all();
    grown_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::resize(int threads) {
    const int before = size_;
    if (threads == before) return;
    while (int(workers_.size()) + 1 < threads) workers_.emplace_back(&Pool::serve, this, int(workers_.size()) + 1);
    {
        const std::lock_guard lock(sleep_mutex_);
        size_ = threads;
    }
    if (threads > before) grown_.notify_all();
    // A worker that is left out may still be looking for tasks of the last round. It must not find the next one's.
    for (int thread = threads; thread < before; ++thread)
        while (!spin_until([&] { return !shares_[thread].owner_works; })) continue;
}

void Pool::run(int tasks, Task task, const void* closure) {
    const int threads = size();
    if (tasks <= 1 || threads == 1 || rounds_) {
        const auto began = rounds_ ? Clock::now() : Clock::time_point();
        for (int index = 0; index < tasks; ++index) task(closure, index, 0);
        if (rounds_) rounds_->push_back({tasks, std::chrono::duration<double>(Clock::now() - began).count()});
        return;
    }
    task_ = task;
    closure_ = closure;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int thread = 0; thread < threads; ++thread) {
        const uint64_t begin = uint64_t(tasks) * thread / threads, end = uint64_t(tasks) * (thread + 1) / threads;
        shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
    }
    ++round_;
    if (sleepers_ > 0) {
        const std::lock_guard lock(sleep_mutex_);
        wake_.notify_all();
    }
    work(0, threads);
    // Only claimed tasks are awaited, so a worker that is asleep or off its core delays nobody.
    while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

void Pool::work(int thread, int threads) {
    const auto has_task = [](uint64_t range) { return uint32_t(range) < range >> 32; };
    int finished = 0;
    for (int offset = 0; offset < threads; ++offset) {
        auto& share = shares_[(thread + offset) % threads].range;
        while (has_task(share.load(std::memory_order_relaxed))) {
            const uint64_t claim = share.fetch_add(1, std::memory_order_acquire);
            if (!has_task(claim)) break;
            task_(closure_, int(uint32_t(claim)), thread);  // a claim keeps its round, and so these two, alive
            ++finished;
        }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::serve(int thread) {
    const FloatModeScope mode;
    for (uint64_t seen = 0; !stopping_;) {
        if (thread >= size_) {
            std::unique_lock lock(sleep_mutex_);
            grown_.wait(lock, [&] { return thread < size_ || stopping_; });
        }
        const auto called = [&] { return round_ != seen || stopping_; };
        const auto deadline = Clock::now() + kSpinTime;
        while (!spin_until(called)) {
            if (Clock::now() < deadline) continue;
            std::unique_lock lock(sleep_mutex_);
            ++sleepers_;
            wake_.wait(lock, called);
            --sleepers_;
        }
        seen = round_;
        shares_[thread].owner_works = true;
        if (const int threads = size_; thread < threads) work(thread, threads);
        shares_[thread].owner_works.store(false, std::memory_order_release);
    }
}

int thread_count(const Pool& pool) { return pool.size(); }

void run_tasks(Pool& pool, int tasks, Task task, const void* closure) { pool.run(tasks, task, closure); }

char* shared_scratch(Pool& pool, size_t bytes) { return pool.shared.reserve(bytes); }

char* const* thread_scratch(Pool& pool, size_t bytes_each) {
    const size_t stride = (bytes_each / 4096 + 2) * 4096;  // a page apart, out of reach of hardware prefetch
    char* const start = pool.separate.reserve(stride * pool.size());
    pool.separate_starts.resize(pool.size());
    for (int thread = 0; thread < pool.size(); ++thread) pool.separate_starts[thread] = start + thread * stride;
    return pool.separate_starts.data();
}

}  // namespace relume
