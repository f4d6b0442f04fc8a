// The update of 16-bit parameters that have master weights.
#include "kernels/optim/master_store.h"

#include "cpu/optim/update.h"

namespace ottava::cpu {
namespace {

const bool registered =
    register_kernel(DeviceType::kCpu, &update<optim::MasterStore, optim::WithMaster>);

}  // namespace
}  // namespace ottava::cpu
