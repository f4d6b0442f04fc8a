// The update of 16-bit parameters that have master weights.
#include "ottava/optim/mastered.h"

#include "cpu/update.h"

namespace ottava::cpu {
namespace {

const bool registered = register_kernel(DeviceType::kCpu, &update<optim::Mastered>);

}  // namespace
}  // namespace ottava::cpu
