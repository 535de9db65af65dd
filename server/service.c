#include "server/service.h"

int mn_service_check_phase(const struct mn_service_config *config, Mn__Phase phase,
                           const Mn__Step *step, bool wants_values, struct mn_error *err) {
    if (phase == MN__PHASE__APPLY) return MN_OK;
    if (phase != MN__PHASE__COMMIT && (phase != MN__PHASE__STAGE || wants_values))
        return mn_fail(err, MN_EINVAL, "a push in an unknown phase, or staged with a pull");
    if (!config->rules->policy->stages_pushes || !step || step->whole == 0)
        return mn_fail(err, MN_EINVAL, "a push that cannot be staged in this job, or has no name");
    return MN_OK;
}
