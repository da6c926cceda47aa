// From tensors to the terms of the copy engine.
#pragma once

#include "core/kernels.h"
#include "core/memory.h"

namespace ragged {

// The stride of the dims [from, to) seen as one, if they have one.
std::optional<int64_t> flat_stride(const Tensor& tensor, int64_t from, int64_t to);

// Describes inputs to a plan, and keeps alive what the descriptions point to.
class Sources {
 public:
  // `dim` counts the rows, the dims before it are the lines, and those after it make up a row. A view whose lines or
  // row have no single stride is copied first.
  Rows rows(const Tensor& tensor, int64_t dim = 0);

  // Tensors of another dtype than `like` are converted first. Only those with rows along `dim` need to have that dim.
  void list(at::TensorList tensors, int64_t dim, const Tensor& like, ListedItems& items);

 private:
  std::vector<Tensor> kept_;
};

// A number as an element of some dtype.
struct Fill {
  Fill() = default;
  Fill(const char* op, const char* name, const Scalar& value, at::ScalarType dtype);

  char bytes[16] = {};
};

// Fills the dense `output` in memory order, with rows of `row_elements`.
void run_plan(const Plan& plan, const Tensor& output, int64_t row_elements, const Fill& fill = {});

// The number of elements in the dims from `from` on.
int64_t elements_from(const Tensor& tensor, int64_t from);

// Whether `side` is "left", as against "right".
bool pads_left(const char* op, const char* name, std::string_view side);

}  // namespace ragged
