/* A stub libnvidia-ml.so.1. A handle is the GPU's row in the description, plus one; cards come before slices. */
#include "fleet.h"

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, GPU_IS_LOST = 15 };
enum { MIG_SLOTS = 7, NO_PERMISSION = 4 };

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} Process;

static int users;

#define ENTER   \
    READ_FLEET; \
    if (!users) return UNINITIALIZED

#define ENTER_DEVICE                                                 \
    ENTER;                                                           \
    if (handle < 1 || handle > fleet.count) return INVALID_ARGUMENT; \
    int row = (int)handle - 1;                                       \
    Gpu *gpu = &fleet.gpus[row];                                     \
    if (is_lost(&fleet, row)) return GPU_IS_LOST

static int give_text(char *into, unsigned size, const char *text) {
    return (unsigned)snprintf(into, size, "%s", text) < size ? OK : INSUFFICIENT_SIZE;
}

static unsigned count_cards(const Fleet *fleet) {
    unsigned cards = 0;
    for (int row = 0; row < fleet->count; row++) cards += fleet->gpus[row].parent < 0;
    return cards;
}

const char *nvmlErrorString(int status) { return status == 28 ? "GPU not found" : "Unknown Error"; }

int nvmlInitWithFlags(unsigned flags) {
    READ_FLEET;
    users++;
    return OK;
}

int nvmlShutdown(void) {
    ENTER;
    users--;
    return OK;
}

int nvmlSystemGetDriverVersion(char *into, unsigned size) {
    ENTER;
    return give_text(into, size, fleet.driver);
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    ENTER;
    *version = fleet.cuda;
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER;
    *count = count_cards(&fleet);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    ENTER;
    if (index >= count_cards(&fleet)) return INVALID_ARGUMENT;
    if (is_lost(&fleet, index)) return GPU_IS_LOST;
    *handle = index + 1;
    return OK;
}

int nvmlDeviceGetName(long handle, char *into, unsigned size) {
    ENTER_DEVICE;
    return give_text(into, size, gpu->name);
}

int nvmlDeviceGetUUID(long handle, char *into, unsigned size) {
    ENTER_DEVICE;
    int is_orin = gpu->major == 8 && gpu->minor == 7; /* whose UUID has no prefix */
    return give_text(into, size, gpu->uuid + (is_orin ? strlen("GPU-") : 0));
}

int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) {
    ENTER_DEVICE;
    if (gpu->parent >= 0) return INVALID_ARGUMENT;
    *minor = row;
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    ENTER_DEVICE;
    if (gpu->parent >= 0) return INVALID_ARGUMENT;
    *major = gpu->major;
    *minor = gpu->minor;
    return OK;
}

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    ENTER_DEVICE;
    if (gpu->unified) return NOT_SUPPORTED;
    if (gpu->mig_mode) return NO_PERMISSION;
    memory->total = (unsigned long long)gpu->memory_mib * MIB;
    memory->free = (unsigned long long)free_mib(&fleet, row) * MIB;
    memory->used = memory->total - memory->free;
    return OK;
}

int nvmlDeviceGetComputeMode(long handle, int *mode) {
    ENTER_DEVICE;
    if (gpu->mig_mode) return NOT_SUPPORTED;
    *mode = gpu->compute_mode;
    return OK;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    ENTER_DEVICE;
    if (gpu->parent >= 0 || (!gpu->mig_mode && gpu->major != 9 && gpu->major != 10)) return NOT_SUPPORTED;
    *current = *pending = gpu->mig_mode;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) {
    ENTER_DEVICE;
    *count = gpu->mig_mode ? MIG_SLOTS : 0;
    return OK;
}

/* Slices fill the last slots, so that a reader has to walk past empty ones. */
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *slice) {
    ENTER_DEVICE;
    if (!gpu->mig_mode) return NOT_SUPPORTED;
    unsigned slot = MIG_SLOTS;
    for (int other = fleet.count - 1; other >= 0; other--) {
        if (fleet.gpus[other].parent == row && --slot == index) {
            *slice = other + 1;
            return OK;
        }
    }
    return NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *into) {
    ENTER_DEVICE;
    unsigned room = into ? *count : 0;
    *count = 0;
    for (int slot = -1; slot < SLOTS; slot++) {
        Holder holder = slot < 0 ? (Holder){STRANGER_PID, gpu->stranger_mib} : slot_holder(row, slot);
        if (!holder.mib) continue;
        if (*count < room) into[*count] = (Process){holder.pid, (unsigned long long)holder.mib * MIB, -1u, -1u};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

/* A quarter, while any process has a context. */
int nvmlDeviceGetUtilizationRates(long handle, unsigned *percents) {
    ENTER_DEVICE;
    if (gpu->parent >= 0) return NOT_SUPPORTED;
    percents[0] = percents[1] = 25 * (free_mib(&fleet, row) < gpu->memory_mib - gpu->stranger_mib);
    return OK;
}
