#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernel_table.h"

namespace relume {

using NamedTables = std::vector<std::pair<std::string, const KernelTable*>>;

// The kernel tables that this CPU can run, fastest first.
const NamedTables& runnable_tables();

// The maker's name, a space, and whatever tells its CPUs apart.
std::string cpu_model();

}  // namespace relume
