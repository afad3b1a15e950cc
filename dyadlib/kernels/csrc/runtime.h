// Threads and scratch memory, shared by the kernels of every instruction set.
#pragma once

#include "problem.h"

namespace dyad {

// GOMP_parallel, which GNU's and LLVM's OpenMP both export. Borrowing it from the runtime that
// torch loaded puts us on torch's own threads; a second pool would fight them for the cores.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
void use_openmp(OpenMpParallel parallel);

// Runs body(context, task, worker) for each task, with worker < threads. Bodies must not throw.
using TaskBody = void (*)(const void* context, Index task, int worker);
void run_tasks(int threads, Index tasks, TaskBody body, const void* context);

// Uninitialised memory, aligned to a cache line, that lasts until this thread next asks for the
// slot. It is kept between calls, since touching fresh pages costs more than filling them.
enum class Slot { shared, workers, hidden };
float* scratch(Slot slot, Index floats);

// Frees this thread's scratch if a very wide layer has made it large.
void trim_scratch(int threads);

}  // namespace dyad
