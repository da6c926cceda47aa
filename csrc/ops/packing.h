// The index arrays of a PackedSequence, made or checked on the host.
#pragma once

#include "core/checks.h"

namespace ragged {

// Raises unless `permutation` is one. On a GPU that is a device-side assert.
Tensor checked_inverse(const char* op, const char* name, const Tensor& permutation);

class Packing {
 public:
  // Orders the items by their `lengths`, which are on the CPU and at most `limit`. Ties keep their order.
  static Packing of_lengths(const char* op, const Tensor& lengths, int64_t limit, bool enforce_sorted,
                            at::Device device);

  // Checks the arrays of a sequence of `rows` rows on `device`.
  static Packing of_sequence(const char* op, const Tensor& batch_sizes, const std::optional<Tensor>& unsorted_indices,
                             int64_t rows, at::Device device);

  int64_t items() const { return batch_sizes.const_data_ptr<int64_t>()[0]; }
  // These are null for a sorted batch.
  Indices order() const { return {in_order_ ? nullptr : sorted_indices.const_data_ptr()}; }
  Indices ranks() const { return {in_order_ ? nullptr : unsorted_indices.const_data_ptr()}; }

  // On the CPU, in the items' own order. An unsorted batch costs a GPU a sync.
  Tensor lengths() const;
  // The running sum of the lengths, on the device.
  Tensor offsets() const;

  Tensor batch_sizes;
  Tensor sorted_indices;
  Tensor unsorted_indices;
  Offsets steps;  // where each time step starts

 private:
  void find_steps(at::Device device);

  Tensor step_starts_;
  bool in_order_ = true;
};

}  // namespace ragged
