#include "cpu/kernels.h"

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace ragged::cpu {

// at::parallel_for is inline, so it would need the OpenMP runtime of torch's compiler. This form is compiled into
// torch.
void in_parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (count < 2 * grain) return body(0, count);
  struct Work {
    c10::function_ref<void(int64_t, int64_t)> body;
    std::atomic<bool> has_failed = false;
    std::exception_ptr error;  // torch would keep only a code of it
  } work{body};
  const auto run = [](int64_t begin, int64_t end, void* given) {
    Work& work = *static_cast<Work*>(given);
    try {
      work.body(begin, end);
    } catch (...) {
      if (!work.has_failed.exchange(true)) work.error = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, run, &work) == AOTI_TORCH_SUCCESS, "torch's threads have failed.");
  if (work.error) std::rethrow_exception(work.error);
}

const Kernels& kernels() {
  static const Kernels table{copy_kernels(), vector_kernels().sparse, vector_kernels().items,
                             vector_kernels().attention};
  return table;
}

}  // namespace ragged::cpu
