// The C function table: checks a call, then hands it to its device's kernel.
#include "common/api.h"

#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>

#include "common/float_mode.h"
#include "common/signature.h"
#include "cpu/memory.h"
#include "cpu/targets.h"
#include "cuda/table.h"

namespace opspec {
namespace {

const Kernels& kernels_for(OpspecDevice device) {
  if (device == OPSPEC_CPU) return cpu::kernels();
#ifdef OPSPEC_WITH_CUDA
  return cuda::kernels();
#else
  throw std::invalid_argument("this build has no CUDA kernels; reinstall with OPSPEC_CUDA=ON");
#endif
}

struct Extent {
  uintptr_t begin, end;
  bool overlaps(const Extent& other) const {
    return begin < end && other.begin < other.end && begin < other.end && other.begin < end;
  }
};

Extent extent_of(const OpspecTensor& tensor) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  const int64_t bytes = element_count(tensor) * dtype_bytes(tensor.dtype);
  if (bytes && (!begin || begin % dtype_bytes(tensor.dtype))) {
    throw std::invalid_argument(describe_tensor(tensor) + " has null or misaligned data");
  }
  return {begin, begin + bytes};
}

void check_outputs(const OpspecCall& call, const Signature& signature) {
  Extent used[OPSPEC_MAX_INPUTS + OPSPEC_MAX_OUTPUTS + 1];
  int count = 0;
  for (const OpspecTensor& input : call.inputs) used[count++] = extent_of(input);
  const auto claim = [&](const Extent& extent, bool may_be_first_input) {
    for (int i = 0; i < count; ++i) {
      const bool in_place = i == 0 && may_be_first_input && extent.begin == used[0].begin;
      if (!in_place && extent.overlaps(used[i])) {
        throw std::invalid_argument("an output overlaps another tensor");
      }
    }
    used[count++] = extent;
  };
  for (int slot = 0; slot < OPSPEC_MAX_OUTPUTS; ++slot) {
    const OpspecTensor &given = call.outputs[slot], &expected = signature.expected_output(slot);
    if (!same_type(given, expected)) {
      throw std::invalid_argument("output " + std::to_string(slot) + " must be " +
                                  describe_tensor(expected) + ", got " + describe_tensor(given));
    }
    claim(extent_of(given), slot == 0 && signature.may_run_in_place());
  }
  const auto scratch = reinterpret_cast<uintptr_t>(call.scratch);
  claim({scratch, scratch + call.scratch_bytes}, false);
}

template <auto kRead, auto kKernel>
void enter(OpspecCall& call, bool sizing) {
  Signature signature(call, sizing);
  const auto args = (signature.*kRead)();
  const auto kernel = kernels_for(call.device).*kKernel;
  if (!kernel) throw std::invalid_argument("this device has no such kernel");
  Context need{true, call.device_index, call.stream, nullptr, 0};
  if (call.device != OPSPEC_CPU) kernel(args, need);  // CPU kernels allocate for themselves.
  if (sizing) {
    for (int i = 0; i < OPSPEC_MAX_OUTPUTS; ++i) call.outputs[i] = signature.expected_output(i);
    call.scratch_bytes = need.scratch_bytes;
    return;
  }
  check_outputs(call, signature);
  if (call.scratch_bytes < need.scratch_bytes) {
    throw std::invalid_argument("needs " + std::to_string(need.scratch_bytes) + " scratch bytes");
  }
  if (call.device == OPSPEC_CPU) {
    for (const OpspecTensor& out : call.outputs) {
      cpu::prefer_huge_pages(out.data, element_count(out) * dtype_bytes(out.dtype));
    }
  }
  Context context{false, call.device_index, call.stream, call.scratch, call.scratch_bytes};
  const DefaultFloatMode mode;
  kernel(args, context);
}

#define OPSPEC_ENTRY(name) {#name, enter<&Signature::name, &Kernels::name>}
constexpr struct {
  const char* name;
  void (*enter)(OpspecCall&, bool);
} kEntries[] = {
    OPSPEC_ENTRY(hswish),          OPSPEC_ENTRY(hswish_grad),  OPSPEC_ENTRY(pad),
    OPSPEC_ENTRY(pad_grad),        OPSPEC_ENTRY(max_pool2d),   OPSPEC_ENTRY(max_pool2d_grad),
    OPSPEC_ENTRY(conv2d),          OPSPEC_ENTRY(conv2d_grad),  OPSPEC_ENTRY(norm),
    OPSPEC_ENTRY(norm_grad),       OPSPEC_ENTRY(norm_moments), OPSPEC_ENTRY(norm_grad_sums),
    OPSPEC_ENTRY(norm_grad_apply),
};

template <bool kSizing>
OpspecStatus dispatch(OpspecCall* call) {
  const auto fail = [call](OpspecStatus status, const char* why) {
    std::snprintf(call->message, sizeof call->message, "native %s: %s", call->kernel, why);
    return status;
  };
  try {
    for (const OpspecTensor& input : call->inputs) element_count(input);
    for (const auto& entry : kEntries) {
      if (std::strcmp(entry.name, call->kernel) != 0) continue;
      entry.enter(*call, kSizing);
      return OPSPEC_OK;
    }
    return fail(OPSPEC_INVALID, "no such kernel");
  } catch (const std::invalid_argument& error) {
    return fail(OPSPEC_INVALID, error.what());
  } catch (const std::bad_alloc&) {
    return fail(OPSPEC_NO_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(OPSPEC_FAILED, error.what());
  }
}

}  // namespace

const OpspecApi kApi = {dispatch<true>, dispatch<false>};

}  // namespace opspec
