#include "ops/autograd.h"

#include <ATen/ops/real.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace ragged {
namespace {

namespace autograd = torch::autograd;

// A shared_ptr in older releases of torch, an intrusive_ptr in newer ones.
using NodePointer = decltype(autograd::Edge::function);

struct DerivativeNode : autograd::Node {
  std::string name() const override { return label; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    if (!grads[0].defined()) return Tensors(num_outputs());
    Tensors tensors;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (const auto& variable : saved) tensors.push_back(variable.unpack(getptr()));
    }
    std::vector<bool> needs(num_outputs());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = task_should_compute_output(i);
    Tensors results = derivative({grads[0], tensors, needs});
    // The engine casts a gradient to its input's dtype, but not from complex to real.
    for (size_t i = 0; i < results.size(); ++i) {
      if (!needs[i]) results[i].reset();
      if (results[i].defined() && results[i].is_complex() && !complex_inputs[i]) results[i] = at::real(results[i]);
    }
    return results;
  }

  void release_variables() override {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved) variable.reset_data();
  }

  const char* label;
  Derivative derivative;
  std::vector<autograd::SavedVariable> saved;
  std::vector<bool> complex_inputs;
};

template <class Node = DerivativeNode>
auto make_node() {
  if constexpr (std::is_same_v<NodePointer, std::shared_ptr<autograd::Node>>) {
    return std::shared_ptr<Node>(new Node, [](Node* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>();
  }
}

}  // namespace

bool needs_history(at::TensorList inputs) {
  bool needed = false;
  for (const Tensor& input : inputs) {
    const auto* meta = input.defined() ? input.unsafeGetTensorImpl()->autograd_meta() : nullptr;
    if (!meta) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(),
                                "torch_ragged has no forward-mode derivatives. Use reverse mode: grad, vjp or jacrev.");
    needed |= meta->requires_grad();
  }
  return needed && c10::GradMode::is_enabled();
}

void record(const char* name, at::TensorList inputs, const Tensor& output, at::TensorList saved,
            Derivative derivative) {
  if (!autograd::isDifferentiableType(output.scalar_type())) return;
  auto node = make_node();
  node->label = name;
  node->derivative = std::move(derivative);
  node->set_next_edges(autograd::collect_next_edges(inputs));
  for (const Tensor& input : inputs) node->complex_inputs.push_back(input.defined() && input.is_complex());
  if (output.is_same(inputs[0])) {
    const auto slot = node->add_input_metadata(output);
    autograd::impl::rebase_history(output, {node, slot});
  } else {
    autograd::set_history(output, node);
  }
  for (const Tensor& tensor : saved) node->saved.emplace_back(tensor, /*is_output=*/tensor.is_same(output));
}

}  // namespace ragged
