#include "core/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace ragged {

Tensor with_huge_pages(Tensor fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (fresh.is_cpu() && fresh.nbytes() >= kHugePageThreshold) {
    const auto start = reinterpret_cast<uintptr_t>(fresh.const_data_ptr());
    const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
    const uintptr_t last = (start + fresh.nbytes()) & ~(kHugePage - 1);
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // only advice, so failure is harmless
  }
#endif
  return fresh;
}

Tensor allocate(const char* op, c10::SymIntArrayRef shape, const at::TensorOptions& options, at::MemoryFormat format) {
  const auto sizes = c10::asIntArrayRefSlowOpt(shape);
  if (sizes) checked_product(op, *sizes);
  if (!options.device().is_cpu() || options.pinned_memory()) return at::empty_symint(shape, options, format);
  return with_huge_pages(at::detail::empty_cpu(sizes.value(), options.dtype().toScalarType(), false, format));
}

Shape shape_of(std::initializer_list<SymInt> leading, const Tensor& tensor, int64_t from) {
  Shape shape(leading);
  shape.append(tensor.sym_sizes().begin() + lesser(from, tensor.dim()), tensor.sym_sizes().end());
  return shape;
}

Tensor staging_table(int64_t count, at::Device device) {
  return with_huge_pages(at::detail::empty_cpu({count}, at::kLong, /*pin_memory=*/device.is_cuda()));
}

Tensor upload(const Tensor& staged, at::Device device) {
  return device.is_cpu() ? staged : staged.to(device, /*non_blocking=*/true);
}

}  // namespace ragged
