// torch_ragged._C. Importing it registers the operators.
#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include "core/host_copy.h"
#include "core/kernels.h"
#include "python/direct.h"
#include "python/lists.h"
#include "python/wrapper.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("torch_version") = C10_STRINGIZE(RAGGED_TORCH_VERSION);
#ifdef RAGGED_WITH_CUDA
  module.attr("cuda_build") = C10_STRINGIZE(RAGGED_WITH_CUDA);
#else
  module.attr("cuda_build") = pybind11::none();
#endif
  module.def("direct_call", ragged::direct_call);
  module.def("wrap", ragged::wrap);
  module.def("unwrap", ragged::unwrap);
  module.def("follow_rows", ragged::follow_rows);
  module.def("is_following", ragged::is_following);
  module.def("own_history", ragged::own_history);
  module.def("read_token_lists", ragged::read_token_lists);
  module.def("set_host_copy", ragged::set_host_copy);
  module.def("host_copy", ragged::host_copy);
#ifdef RAGGED_WITH_EMULATOR
  module.def(
      "emulate_grid",
      [](int64_t blocks, int capability, bool backwards) { ragged::emulation() = {blocks, capability, backwards}; },
      pybind11::arg("blocks"), pybind11::arg("capability") = 0, pybind11::arg("backwards") = true);
#endif
}
