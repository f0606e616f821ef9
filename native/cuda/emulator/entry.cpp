// What backend.py calls.
#include <cuda_runtime.h>

#include <stdexcept>

#include "common/api.h"
#include "cpu/targets.h"
#include "cuda/table.h"

// With no CPU kernels linked in, nothing that this library computes can have fallen back to them.
const opspec::Kernels& opspec::cpu::kernels() {
  throw std::invalid_argument("the emulator has CUDA kernels only");
}

#pragma GCC visibility push(default)
extern "C" {

OpspecStatus emulator_describe(OpspecCall* call) { return opspec::kApi.describe(call); }

OpspecStatus emulator_run(OpspecCall* call, emulator::Order order) {
  emulator::set_order(order);
  return opspec::kApi.run(call);
}

int emulator_launches() { return emulator::launches; }

const char* emulator_obstacle(int device) {
  static std::string reason;
  reason = opspec::cuda::obstacle(device);
  return reason.c_str();
}

int emulator_current_device() {
  int device;
  cudaGetDevice(&device);
  return device;
}
}
#pragma GCC visibility pop
