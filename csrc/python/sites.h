// Finds the user's line from inside an operator.
#pragma once

#include <torch/csrc/python_headers.h>

#include "check/findings.h"

namespace torch_npu {

// `classify(filename)` gives 0 for the user's code, 1 for a library's, and 2 for PyTorch's and ours.
void set_code_classifier(PyObject* classify);

check::Site find_site(bool only_users);
check::Place find_place(check::Site site);

}  // namespace torch_npu
