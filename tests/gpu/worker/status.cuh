// Any failed CUDA or NCCL call ends the rank, with the call and its error in the log.
#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <cstdio>
#include <cstdlib>

[[noreturn]] inline void die(const char* what, const char* why) {
  std::fprintf(stderr, "%s: %s\n", what, why);
  std::_Exit(1);
}

inline void require(cudaError_t status, const char* call) {
  if (status != cudaSuccess) die(call, cudaGetErrorString(status));
}

inline void require(ncclResult_t status, const char* call) {
  if (status != ncclSuccess) die(call, ncclGetErrorString(status));
}

#define MUST(call) require((call), #call)
