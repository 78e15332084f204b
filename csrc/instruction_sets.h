#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernel_table.h"

namespace relume {

// The kernel tables that this CPU can run, by name, fastest first.
std::vector<std::pair<std::string, const KernelTable*>> runnable_tables();

}  // namespace relume
