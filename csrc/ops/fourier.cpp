// The Fourier transform of each item at its own length. Bluestein's identity makes it a convolution with a chirp, and a
// convolution allows padding, so torch's transform of one size serves a whole bucket.
#include <ATen/ops/arange.h>
#include <ATen/ops/fft_fft.h>
#include <ATen/ops/fft_ifft.h>
#include <ATen/ops/polar.h>
#include <c10/util/MathConstants.h>
#include <c10/util/llvmMathExtras.h>

#include "ops/buckets.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// For (items, length, width), padded with zeros.
Tensor transform_bucket(const Tensor& padded, const Tensor& host_lengths, bool inverse) {
  const int64_t length = padded.size(1), size = c10::llvm::PowerOf2Ceil(2 * length - 1);
  const Tensor lengths = upload(host_lengths, padded.device()).clamp_min(1).view({-1, 1, 1});
  const Tensor places = at::arange(size, lengths.options()).unsqueeze(1), distances = places.minimum(size - places);
  // The remainder keeps the angle exact for long items.
  const Tensor turns = distances.square().remainder(2 * lengths).to(at::kDouble) / lengths;
  const Tensor chirp = at::polar(turns.new_ones({}), turns * (inverse ? 1 : -1) * c10::pi<double>).to(padded.dtype());
  const Tensor first = chirp.narrow(1, 0, length);
  const Tensor spectrum = at::fft_fft(padded * first, size, 1).mul_(at::fft_fft(chirp.conj_physical(), size, 1));
  return at::fft_ifft(spectrum, size, 1).narrow(1, 0, length) * first;
}

Tensor fft(const Tensor& values, const Tensor& offsets, bool inverse) {
  TORCH_CHECK(values.scalar_type() == at::kComplexFloat || values.scalar_type() == at::kComplexDouble,
              "fft: values must be complex64 or complex128, but are ", values.scalar_type(), ".");
  return map_in_buckets("fft", offsets, {{values, 0}}, [&](const Tensors& parts, const Tensor& lengths) {
    return transform_bucket(parts[0], lengths, inverse);
  });
}

Tensor with_history(const Tensor& values, const Tensor& offsets, bool inverse) {
  Tensor result = Operator<fft>::below_autograd(values, offsets, inverse);
  if (!needs_history(values)) return result;
  record("FftBackward", values, result, offsets,
         [inverse](const Backward& b) { return Tensors{Operator<fft>::call(b.grad, b.saved[0], !inverse)}; });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<fft>::define(library, "fft(Tensor values, Tensor offsets, bool inverse=False) -> Tensor", with_history,
                        {kMayWait});
}

}  // namespace ragged
