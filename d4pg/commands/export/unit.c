/* An FMI 2.0 co-simulation unit around policy.h. Value references count the observations, and then the actions.
 *
 * Each fmi2DoStep is one step of the policy, on the inputs as they are then. Its outputs hold until the next.
 * The few types of the standard that are needed stand here, so that the unit builds with no other header.
 */
#include <stddef.h>
#include <stdlib.h>

#include "policy.h"

#if defined(FMI2_FUNCTION_PREFIX)
#define PASTE(a, b) a##b
#define PREFIXED(a, b) PASTE(a, b)
#define FMI(type, name) type PREFIXED(FMI2_FUNCTION_PREFIX, name)
#elif defined(_WIN32)
#define FMI(type, name) __declspec(dllexport) type name
#else
#define FMI(type, name) type name
#endif

typedef enum { OK, WARNING, DISCARD, FAILED } Status;
typedef const unsigned *References;

typedef struct {
    policy_state state;
    float observation[policy_OBSERVATIONS], action[policy_ACTIONS];
    int stepped;
} Unit;

FMI(const char *, fmi2GetTypesPlatform)(void) { return "default"; }
FMI(const char *, fmi2GetVersion)(void) { return "2.0"; }

FMI(void *, fmi2Instantiate)(const char *name, int type, const char *guid, const char *resources, const void *callbacks,
                             int visible, int logging) {
    (void)name, (void)guid, (void)resources, (void)callbacks, (void)visible, (void)logging;
    return type == 1 ? calloc(1, sizeof(Unit)) : NULL;
}

FMI(void, fmi2FreeInstance)(void *unit) { free(unit); }

FMI(Status, fmi2Reset)(void *instance) {
    static const Unit blank;
    *(Unit *)instance = blank;
    return OK;
}

FMI(Status, fmi2SetReal)(void *instance, References references, size_t count, const double *values) {
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= policy_OBSERVATIONS) return FAILED;
        ((Unit *)instance)->observation[references[i]] = (float)values[i];
    }
    return OK;
}

FMI(Status, fmi2GetReal)(void *instance, References references, size_t count, double *values) {
    Unit *unit = instance;
    if (!unit->stepped) { /* the outputs start as the first step will make them */
        policy_step(&unit->state, unit->observation, unit->action);
        policy_reset(&unit->state);
    }
    for (size_t i = 0; i < count; i++) {
        unsigned at = references[i];
        if (at >= policy_OBSERVATIONS + policy_ACTIONS) return FAILED;
        values[i] = at < policy_OBSERVATIONS ? unit->observation[at] : unit->action[at - policy_OBSERVATIONS];
    }
    return OK;
}

FMI(Status, fmi2DoStep)(void *instance, double time, double length, int final) {
    Unit *unit = instance;
    (void)time, (void)length, (void)final;
    policy_step(&unit->state, unit->observation, unit->action);
    unit->stepped = 1;
    return OK;
}

FMI(Status, fmi2SetupExperiment)(void *unit, int tolerant, double tolerance, double start, int stops, double stop) {
    (void)unit, (void)tolerant, (void)tolerance, (void)start, (void)stops, (void)stop;
    return OK;
}

FMI(Status, fmi2SetDebugLogging)(void *unit, int on, size_t count, const char *const *categories) {
    (void)unit, (void)on, (void)count, (void)categories;
    return OK;
}

#define NOTHING_TO_DO(name) \
    FMI(Status, name)(void *unit) { return unit ? OK : FAILED; }
NOTHING_TO_DO(fmi2EnterInitializationMode)
NOTHING_TO_DO(fmi2ExitInitializationMode)
NOTHING_TO_DO(fmi2Terminate)

/* Every variable is real. */
#define NO_SUCH_VARIABLES(name) \
    FMI(Status, name)(void *unit, References references, size_t count, const void *values) { \
        (void)unit, (void)references, (void)values; \
        return count ? FAILED : OK; \
    }
NO_SUCH_VARIABLES(fmi2GetInteger)
NO_SUCH_VARIABLES(fmi2GetBoolean)
NO_SUCH_VARIABLES(fmi2GetString)
NO_SUCH_VARIABLES(fmi2SetInteger)
NO_SUCH_VARIABLES(fmi2SetBoolean)
NO_SUCH_VARIABLES(fmi2SetString)

/* The standard wants these to exist, although the description offers none of them. */
#define NOT_OFFERED(name, status) \
    FMI(Status, name)(void *unit) { return unit ? status : FAILED; }
NOT_OFFERED(fmi2GetFMUstate, FAILED)
NOT_OFFERED(fmi2SetFMUstate, FAILED)
NOT_OFFERED(fmi2FreeFMUstate, FAILED)
NOT_OFFERED(fmi2SerializedFMUstateSize, FAILED)
NOT_OFFERED(fmi2SerializeFMUstate, FAILED)
NOT_OFFERED(fmi2DeSerializeFMUstate, FAILED)
NOT_OFFERED(fmi2GetDirectionalDerivative, FAILED)
NOT_OFFERED(fmi2SetRealInputDerivatives, FAILED)
NOT_OFFERED(fmi2GetRealOutputDerivatives, FAILED)
NOT_OFFERED(fmi2CancelStep, FAILED)
NOT_OFFERED(fmi2GetStatus, DISCARD)
NOT_OFFERED(fmi2GetRealStatus, DISCARD)
NOT_OFFERED(fmi2GetIntegerStatus, DISCARD)
NOT_OFFERED(fmi2GetBooleanStatus, DISCARD)
NOT_OFFERED(fmi2GetStringStatus, DISCARD)
