// Threads from the OpenMP runtime that PyTorch has loaded. Calling it through pointers needs no OpenMP
// support in the compiler, and never starts a second pool that would compete with PyTorch's. A `Pool`
// holds GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
#pragma once
#include <sched.h>
#include "vector.h"

struct Barrier {
  alignas(64) int arrived = 0;
  alignas(64) int round = 0;
};

struct Team {
  int rank, size;
  Barrier* barrier;

  // This thread's share of `count` items is begin(count) up to end(count).
  i64 begin(i64 count) const { return count * rank / size; }
  i64 end(i64 count) const { return count * (rank + 1) / size; }

  void wait() const {
    if (size == 1) return;
    int round = __atomic_load_n(&barrier->round, __ATOMIC_ACQUIRE);
    if (__atomic_add_fetch(&barrier->arrived, 1, __ATOMIC_ACQ_REL) == size) {
      __atomic_store_n(&barrier->arrived, 0, __ATOMIC_RELAXED);
      __atomic_store_n(&barrier->round, round + 1, __ATOMIC_RELEASE);
    }
    for (i64 spins = 0; __atomic_load_n(&barrier->round, __ATOMIC_ACQUIRE) == round; spins++)
      if (spins > 20000) sched_yield();  // the other thread may need this core
  }
};

// Runs body(team) on at most pool.threads threads.
template <class Body>
void in_parallel(const Pool& pool, Body body) {
  Barrier barrier;
  if (pool.threads == 1) return body(Team{0, 1, &barrier});
  auto member = [&] { body(Team{((int (*)())pool.rank)(), ((int (*)())pool.size)(), &barrier}); };
  auto run = (void (*)(void (*)(void*), void*, unsigned, unsigned))pool.run;
  run([](void* call) { (*(decltype(member)*)call)(); }, &member, pool.threads, 0);
}

// Working memory for one call. Entry points return 1 if there is none.
template <class T>
struct Scratch {
  T* data;
  bool failed;
  explicit Scratch(i64 count)
      : data(count ? (T*)aligned_alloc(64, divide_up(count * sizeof(T), 64) * 64) : nullptr), failed(count && !data) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
};

template <class... T>
bool missing(const Scratch<T>&... scratch) {
  return (scratch.failed || ...);
}
