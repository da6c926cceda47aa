// The CTC loss of each item, by torch's kernel on buckets.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>

#include "ops/buckets.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

void check_labels(const char* op, const Tensor& targets, int64_t blank, int64_t classes) {
  check_index_dtype(op, "targets", targets);
  TORCH_CHECK_VALUE(within(blank, classes), op, ": blank is ", blank, ", but there are ", classes, " classes.");
  if (!checks_on_host(targets.device())) {
    return at::_assert_async(targets.ge(0).logical_and_(targets.lt(classes)).all(), "device-side assert: a bad target");
  }
  const IndexVector labels(op, "targets", targets);
  for (int64_t i = 0; i < labels.size(); ++i)
    TORCH_CHECK_INDEX(within(labels[i], classes), op, ": a target is ", labels[i], ", but there are ", classes,
                      " classes.");
}

// Also gives each loss's derivative if `with_slopes`, so that the table of paths need not be kept.
std::tuple<Tensor, Tensor> ctc(const Tensor& log_probs, const Tensor& offsets, const Tensor& targets,
                               const Tensor& target_offsets, int64_t blank, bool zero_infinity, bool with_slopes) {
  const char* op = "ctc_loss";
  const CheckedOffsets frames(op, log_probs, offsets), labels(op, targets, target_offsets);
  check_same_device(op, "log_probs", log_probs, "targets", targets);
  TORCH_CHECK(log_probs.dim() == 2 && targets.dim() == 1 && frames.items == labels.items, op,
              ": expected (frames, classes) and (labels,) for equally many items, but got ", log_probs.sizes(), " for ",
              frames.items, " and ", targets.sizes(), " for ", labels.items, ".");
  TORCH_CHECK(log_probs.scalar_type() == at::kFloat || log_probs.scalar_type() == at::kDouble, op,
              ": log_probs must be float32 or float64, but are ", log_probs.scalar_type(), ".");
  check_labels(op, targets, blank, log_probs.size(1));
  const int64_t classes = log_probs.size(1);
  std::vector<Extents> sizes;
  read_lengths(op, frames, 0, sizes);
  read_lengths(op, labels, 1, sizes);
  const Buckets buckets(sizes, {{0, 0, 16 * classes}, {1, 1, 16}}, /*cell_bytes=*/32, log_probs.device());
  const Tensor scores = buckets.pad(0, log_probs.unsqueeze(0), frames);
  const Tensor wanted = buckets.pad(1, targets.to(at::kLong).reshape({1, labels.total, 1}), labels);
  const Tensor losses = log_probs.new_empty({frames.items});
  for (const Bucket& bucket : buckets) {
    std::vector<int64_t> lengths[2];
    for (int64_t slot = bucket.first; slot < bucket.first + bucket.count; ++slot) {
      for (int side = 0; side < 2; ++side) lengths[side].push_back(sizes[buckets.item_in(slot)][side]);
    }
    // torch's kernel takes time first, and refuses a batch without frames.
    const Tensor own = buckets.part(0, scores, bucket, 1).select(1, 0).transpose(0, 1);
    const Tensor input = bucket.sizes[0] > 0 ? own : own.new_zeros({1, bucket.count, classes});
    const Tensor target = buckets.part(1, wanted, bucket, 1).flatten(1);
    const auto [loss, paths] = at::_ctc_loss(input, target, lengths[0], lengths[1], blank, zero_infinity);
    losses.narrow(0, bucket.first, bucket.count).copy_(zero_infinity ? loss.masked_fill(loss.isposinf(), 0) : loss);
    if (!with_slopes || bucket.sizes[0] == 0) continue;
    own.copy_(at::_ctc_loss_backward(loss.new_ones(loss.sizes()), input, target, lengths[0], lengths[1], loss, paths,
                                     blank, zero_infinity));
  }
  return {losses.index_select(0, buckets.ranks()),
          with_slopes ? buckets.unpad(0, scores, frames, 1).squeeze_(0) : log_probs.new_empty({0, classes})};
}

std::tuple<Tensor, Tensor> ctc_with_history(const Tensor& log_probs, const Tensor& offsets, const Tensor& targets,
                                            const Tensor& target_offsets, int64_t blank, bool zero_infinity,
                                            bool with_slopes) {
  const bool trains = needs_history(log_probs);
  const auto [losses, slopes] = Operator<ctc>::below_autograd(log_probs, offsets, targets, target_offsets, blank,
                                                              zero_infinity, with_slopes || trains);
  if (!trains) return {losses, slopes};
  record("CtcSlopesBackward", log_probs, slopes, {},
         [](const Backward&) -> Tensors { TORCH_CHECK_NOT_IMPLEMENTED(false, "ctc_loss has no second derivative."); });
  record("CtcLossBackward", log_probs, losses, {slopes, offsets}, [](const Backward& b) {
    return Tensors{b.saved[0] * call::spread(b.grad, b.saved[1], b.saved[0].sym_size(0)).unsqueeze(1)};
  });
  return {losses, slopes};
}

Tensor ctc_loss(const Tensor& log_probs, const Tensor& offsets, const Tensor& targets, const Tensor& target_offsets,
                int64_t blank, bool zero_infinity) {
  const bool trains = needs_history(log_probs);
  return std::get<0>(Operator<ctc>::call(log_probs, offsets, targets, target_offsets, blank, zero_infinity, trains));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<ctc>::define(library,
                        "_ctc_loss(Tensor log_probs, Tensor offsets, Tensor targets, Tensor target_offsets, int blank, "
                        "bool zero_infinity, bool with_slopes) -> (Tensor, Tensor)",
                        ctc_with_history, {kMayWait});
  define_composite(library,
                   "ctc_loss(Tensor log_probs, Tensor offsets, Tensor targets, Tensor target_offsets, int blank=0, "
                   "bool zero_infinity=False) -> Tensor",
                   ctc_loss);
}

}  // namespace ragged
