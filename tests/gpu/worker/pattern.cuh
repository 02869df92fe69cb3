// What each rank sends, and what each collective must make of it. Elements are bytes summed modulo
// 256, so every size is possible and every result is exact.
#pragma once

#include <cstddef>
#include <cstdint>

enum class Op { AllReduce, AllGather, ReduceScatter, Broadcast, AllToAll };

struct Case {
  Op op;
  size_t bytes;  // of the larger buffer, as nccl-tests counts
  uint32_t seed;
  int rank;
  int ranks;

  __host__ __device__ size_t share() const { return bytes / ranks; }
  __host__ __device__ int root() const { return seed % ranks; }

  __host__ __device__ size_t output_bytes() const {
    if (op == Op::AllReduce || op == Op::Broadcast) return bytes;
    return op == Op::ReduceScatter ? share() : share() * ranks;
  }

  __host__ __device__ uint8_t input(int sender, size_t index) const {
    uint64_t x = index ^ (uint64_t(seed) * ranks + sender) << 36;
    for (int round = 0; round < 2; round++) x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
    return x >> 56;
  }

  __host__ __device__ uint8_t sum(size_t index) const {
    uint8_t total = 0;
    for (int sender = 0; sender < ranks; sender++) total += input(sender, index);
    return total;
  }

  __host__ __device__ uint8_t expected(size_t index) const {
    switch (op) {
      case Op::AllReduce: return sum(index);
      case Op::AllGather: return input(index / share(), index % share());
      case Op::ReduceScatter: return sum(rank * share() + index);
      case Op::Broadcast: return input(root(), index);
      default: return input(index / share(), rank * share() + index % share());
    }
  }
};

struct Verdict {
  unsigned long long wrong = 0;
  unsigned long long first_wrong = ~0ull;
};

#define FOR_EACH_INDEX(index, count)                                             \
  for (size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); \
       index += size_t(gridDim.x) * blockDim.x)

// The output starts wrong in every byte, so that nothing left unwritten passes by chance.
__global__ void fill(Case c, uint8_t* input, uint8_t* output) {
  FOR_EACH_INDEX(i, c.bytes) input[i] = c.input(c.rank, i);
  FOR_EACH_INDEX(i, c.output_bytes()) output[i] = ~c.expected(i);
}

__global__ void compare(Case c, const uint8_t* output, Verdict* verdict) {
  unsigned long long wrong = 0;
  FOR_EACH_INDEX(i, c.output_bytes()) {
    if (output[i] != c.expected(i) && wrong++ == 0) atomicMin(&verdict->first_wrong, i);
  }
  if (wrong > 0) atomicAdd(&verdict->wrong, wrong);
}
