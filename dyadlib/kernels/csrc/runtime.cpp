#include "runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>
#include <vector>

namespace dyad {
namespace {

constexpr std::size_t kCacheLine = 64, kMiB = 1 << 20, kHugePage = 2 * kMiB;
constexpr std::size_t kKeptBytes = 64 * kMiB, kKeptBytesPerThread = 8 * kMiB;

std::atomic<OpenMpParallel> openmp_parallel{nullptr};

struct Job {
  TaskBody body;
  const void* context;
  Index tasks;
  std::atomic<Index> next_task{0};
  std::atomic<int> next_worker{0};
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  const int worker = job.next_worker++;
  for (Index task; (task = job.next_task++) < job.tasks;) job.body(job.context, task, worker);
}

void work_on_new_threads(int threads, Job& job) {
  std::vector<std::thread> helpers;
  try {
    for (int i = 1; i < threads && i < job.tasks; ++i) helpers.emplace_back(work, &job);
  } catch (const std::exception&) {
    // The threads that did start take all the tasks.
  }
  work(&job);
  for (std::thread& helper : helpers) helper.join();
}

struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;

  ~Buffer() { release(); }

  void release() {
    std::free(data);
    data = nullptr;
    bytes = 0;
  }

  void grow(std::size_t wanted) {
    release();
    const bool huge = wanted >= kHugePage;
    if (posix_memalign(&data, huge ? kHugePage : kCacheLine, wanted) != 0) {
      data = nullptr;
      throw std::bad_alloc();
    }
    bytes = wanted;
#ifdef MADV_HUGEPAGE
    if (huge) madvise(data, bytes, MADV_HUGEPAGE);  // only advice, so failure is harmless
#endif
  }
};

thread_local Buffer buffers[3];

}  // namespace

void use_openmp(OpenMpParallel parallel) {
  // GNU's OpenMP waits for ever, in a forked child, for threads that only the parent has.
  static const bool fork_is_handled =
      pthread_atfork(nullptr, nullptr, [] { openmp_parallel = nullptr; }) == 0;
  if (fork_is_handled) openmp_parallel = parallel;
}

void run_tasks(int threads, Index tasks, TaskBody body, const void* context) {
  Job job{body, context, tasks};
  if (threads <= 1 || tasks <= 1) {
    work(&job);
  } else if (const OpenMpParallel parallel = openmp_parallel) {
    // The whole team, even for few tasks: GNU's OpenMP ends the threads that a region leaves out.
    parallel(work, &job, static_cast<unsigned>(threads), 0);
  } else {
    work_on_new_threads(threads, job);
  }
}

float* scratch(Slot slot, Index floats) {
  Buffer& buffer = buffers[static_cast<int>(slot)];
  const std::size_t bytes = static_cast<std::size_t>(floats) * sizeof(float);
  if (bytes > buffer.bytes) buffer.grow(bytes);
  return static_cast<float*>(buffer.data);
}

void trim_scratch(int threads) {
  std::size_t held = 0;
  for (const Buffer& buffer : buffers) held += buffer.bytes;
  if (held <= kKeptBytes + threads * kKeptBytesPerThread) return;
  for (Buffer& buffer : buffers) buffer.release();
}

}  // namespace dyad
