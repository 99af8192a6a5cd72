// Finds the user's line from inside an operator.
#pragma once

#include <torch/csrc/python_headers.h>

#include "check/findings.h"

namespace torch_npu {

// `classify(filename)` gives 0 for the user's code, 1 for a library's, 2 for the parts of PyTorch that own memory as a
// library does, such as optimizers, and 3 for the rest of PyTorch's and ours.
void set_code_classifier(PyObject* classify);

check::Site find_site(bool only_users);

// The innermost line of a library that the user's code has called. Null if there is none.
check::Site find_library_site();

check::Place find_place(check::Site site);

}  // namespace torch_npu
