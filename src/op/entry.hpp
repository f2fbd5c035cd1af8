// All that the file of an entry in the table needs. op/operator.hpp says what an entry is, and op/plan.hpp what a
// family of kernels is.
#pragma once

#include <fmt/format.h>

#include "op/call.hpp"
#include "op/loops.hpp"
