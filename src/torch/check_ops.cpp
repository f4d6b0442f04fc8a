// Operators behind ottava.check. Python holds each layer's Audit by a number.
#include <limits>
#include <locale>
#include <unordered_map>

#include "ottava/audit.h"
#include "ottava/backend/error.h"
#include "views.h"

namespace ottava::binding {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Audit>> audits;
  int64_t last = 0;
};

Registry registry;

std::shared_ptr<Audit> find(int64_t handle) {
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.audits.find(handle);
  return found == registry.audits.end() ? nullptr : found->second;
}

// Keeps its audit alive, which another thread may close while an operator runs.
struct Relay final : Observer {
  void cast(const Context& context, const CastCall& call, const Work& work) override {
    CastCall named = call;
    if (weight_of) {
      named.options.role = kWeight;
      named.options.layer = static_cast<size_t>(*weight_of);
    }
    audit->cast(context, named, work);
  }

  void matmul(const Context& context, const GemmCall& call, const Work& work) override {
    audit->matmul(context, call, work);
  }

  void after_groups(const Context& context, const GroupedGemm& gemm,
                    std::span<const int32_t> ends) override {
    audit->after_groups(context, gemm, ends);
  }

  std::shared_ptr<Audit> audit;
  std::optional<int64_t> weight_of;  // if set, every cast is of this layer's weight
};

int64_t open(const std::string& recipe, bool unquantised, std::optional<double> tolerance,
             bool shares_amaxes, bool scales_loss) {
  auto audit = std::make_shared<Audit>(unquantised ? Baseline::kUnquantised : Baseline::kDecoded,
                                       recipe.empty() ? Recipe{} : parse_recipe(recipe), tolerance,
                                       Circumstances{shares_amaxes, scales_loss});
  const std::scoped_lock lock(registry.mutex);
  registry.audits[++registry.last] = std::move(audit);
  return registry.last;
}

void close(int64_t handle) {
  const std::scoped_lock lock(registry.mutex);
  registry.audits.erase(handle);
}

// Directs this thread's work to an audit, or for 0 to none.
void attach(int64_t handle, std::optional<int64_t> weight_of) {
  thread_local Relay relay;
  relay.audit = find(handle);
  relay.weight_of = weight_of;
  TorchContext::thread_observer = relay.audit ? &relay : nullptr;
}

// No fault is no string, because torch 2.11 leaks each one that an operator returns.
std::tuple<int64_t, std::optional<std::string>> take_fault(int64_t handle) {
  const std::shared_ptr<Audit> audit = find(handle);
  const Fault fault = audit ? audit->take_fault() : Fault{};
  if (fault.text.empty()) return {};
  return {static_cast<int64_t>(fault.layer), fault.text};
}

using Fields = std::initializer_list<std::pair<const char*, double>>;

void write_object(std::ostream& out, const char* kind, const char* name, Fields fields) {
  if (out.tellp() > 0) out << ", ";
  out << "{\"" << kind << "\": \"" << name << '"';
  for (const auto& [key, value] : fields) {
    out << ", \"" << key << "\": " << smaller<double>(value, std::numeric_limits<float>::max());
  }
  out << '}';
}

// A JSON list, with an object for each operand and GEMM that was seen.
std::string findings(int64_t handle, int64_t layer) {
  const std::shared_ptr<Audit> audit = find(handle);
  require(audit != nullptr, "there is no open audit ", handle);
  const Findings all = audit->findings()[static_cast<size_t>(layer)];
  const auto share = [](double part, double whole) { return whole == 0.0 ? 0.0 : part / whole; };
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(15);
  for (size_t role = 0; role < all.operands.size(); ++role) {
    const OperandFindings& found = all.operands[role];
    if (found.casts == 0) continue;
    const double snr = found.energy.decibels();
    const bool live = found.live_casts > 0;
    write_object(out, "operand", kOperandNames[role],
                 {{"casts", found.casts},
                  {"snr", snr},
                  {"typical_snr", live ? found.typical_decibels / found.live_casts : snr},
                  {"expected_snr", live ? found.expected_decibels / found.live_casts : snr},
                  {"underflow", share(found.underflowed, found.values)},
                  {"saturation", share(found.saturated, found.values)},
                  {"saturation_noise", share(found.saturation_noise, found.energy.noise)},
                  {"folding_error", found.folding.relative_error()}});
  }
  for (size_t gemm = 0; gemm < all.gemms.size(); ++gemm) {
    const GemmFindings& found = all.gemms[gemm];
    if (found.calls == 0 && found.overflows == 0) continue;
    write_object(out, "product", kGemmNames[gemm],
                 {{"calls", found.calls},
                  {"partial_calls", found.partial_calls},
                  {"overflows", found.overflows},
                  {"absolute_error", found.absolute_error},
                  {"relative_error", found.relative_error},
                  {"folding_error", found.folding_error}});
  }
  return "[" + out.str() + "]";
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ottava, library) {
  library.def(
      "audit_open(str recipe, bool unquantised, float? tolerance, bool shares_amaxes, "
      "bool scales_loss) -> int");
  library.def("audit_close(int audit) -> ()");
  library.def("audit_attach(int audit, int? weight_of=None) -> ()");
  library.def("audit_take_fault(int audit) -> (int, str?)");
  library.def("audit_findings(int audit, int layer) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(ottava, CompositeExplicitAutograd, library) {
  library.impl("audit_open", TORCH_BOX(&open));
  library.impl("audit_close", TORCH_BOX(&close));
  library.impl("audit_attach", TORCH_BOX(&attach));
  library.impl("audit_take_fault", TORCH_BOX(&take_fault));
  library.impl("audit_findings", TORCH_BOX(&findings));
}

}  // namespace ottava::binding
