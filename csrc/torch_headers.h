// The headers of torch that take longest to read. The build precompiles them, and puts them ahead of each C++ file.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
